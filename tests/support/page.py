"""The chat page in a browser, as a person uses it."""

import shutil

from playwright.sync_api import expect

from tests.support.gateway import ENDLESS

_QUIET_CHROMIUM = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
_GIVE_FILE = """async ([how, name, data, type]) => {
    const given = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    given.items.add(new File([bytes], name, { type }));
    const options = { bubbles: true, cancelable: true, dataTransfer: given, clipboardData: given };
    const Kind = how == "drop" ? DragEvent : ClipboardEvent;
    document.activeElement.dispatchEvent(new Kind(how, options));
}"""
#: Holds the next reply back, from after the line that has these words until `goOn()`.
_PAUSE_REPLY = """(words) => {
    const [realFetch, gate] = [fetch, Promise.withResolvers()];
    window.goOn = gate.resolve;
    async function transform(text, output) {
        for (const line of text.split(/(?<=\\n)/)) {
            output.enqueue(line);
            if (line.includes(words)) await gate.promise;
        }
    }
    window.fetch = async (url, options) => {
        const response = await realFetch(url, options);
        if (!options.body) return response;
        const text = response.body.pipeThrough(new TextDecoderStream());
        const paused = text.pipeThrough(new TransformStream({ transform }));
        return new Response(paused.pipeThrough(new TextEncoderStream()));
    };
}"""
#: A read has to wait for the writes that began before it.
_AWAIT_WRITES = """async () => {
    const done = (request) => new Promise((go) => (request.onsuccess = () => go(request.result)));
    const database = await done(indexedDB.open("despina"));
    await done(database.transaction("chats").objectStore("chats").count());
}"""

expect.set_options(timeout=30_000)


def launch(playwright):
    path = shutil.which("chromium")
    assert path, "These tests need chromium on PATH. ./test provides it."
    return playwright.chromium.launch(executable_path=path, args=_QUIET_CHROMIUM)


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message")
        self.model = page.get_by_label("Model", exact=True)
        self.questions = page.locator(".question p")
        self.answers = page.locator(".answer")
        self.facts = page.locator(".facts").last
        self.problem = page.locator(".problem").last
        self.footer = page.locator("footer")
        self.chats = page.get_by_label("Chats", exact=True).get_by_role("link")
        self.requests, self.errors = [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(error))

    def open(self, url):
        with self.page.expect_response("**/page/models"):
            self.page.goto(url)
        return self

    def reload(self):
        """A script is quicker than the browser's disk, which a person is not."""
        self.page.evaluate(_AWAIT_WRITES)
        self.page.reload()

    def another_tab(self):
        """At the same address. Its errors count as this tab's."""
        other = ChatPage(self.page.context.new_page())
        other.errors = self.errors
        return other.open(self.page.url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def add_to_requests(self, fields, times=None):
        self.page.route(
            "**/page/reply",
            lambda route: route.continue_(post_data=route.request.post_data_json | fields),
            times=times,
        )

    def say_endlessly(self):
        """The script alone would end after a few seconds."""
        self.add_to_requests(ENDLESS, times=1)
        self.say("/forever")

    def say_and_pause(self, text, words):
        """The reply rests once it has these words, until `go_on`."""
        self.page.evaluate(_PAUSE_REPLY, words)
        self.say(text)
        expect(self.answers.last).to_contain_text(words)

    def go_on(self):
        self.page.evaluate("goOn()")
        expect(self.button("Send")).to_be_visible()

    def ask(self, text):
        self.say(text)
        expect(self.questions.last).to_have_text(text)
        expect(self.button("Regenerate")).to_be_visible()

    def set_system_prompt(self, text):
        self.button("Settings").click()
        self.page.get_by_label("System prompt").fill(text)
        self.page.keyboard.press("Escape")

    def give_file(self, how, name, data, type=""):
        """`how` is paste or drop."""
        self.page.evaluate(_GIVE_FILE, [how, name, data, type])

    def paste(self):
        """What is on the clipboard."""
        self.box.fill("")
        self.box.press("Control+v")
        return self.box.input_value()

    @property
    def context(self):
        """The texts of the last request's messages."""
        contents = [message["content"] for message in self.sent[-1]["messages"]]
        return [each if isinstance(each, str) else each[-1]["text"] for each in contents]

    @property
    def sent(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]
