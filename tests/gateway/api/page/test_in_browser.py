"""The page in headless Chromium, in front of real servers."""

import re
import shutil
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateway import ENDLESS, gateway_command
from tests.support.pictures import as_base64, as_file, noise, shapes
from tests.support.ports import free_ports
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import SCRIPTS
from tests.support.server import Server, wait_for

CODE = 'if a < b:\n    print("é")'
FORMATTED = f"# Steps\n\n3. **One**\n4. `two`\n\n```python\n{CODE}\n```\n\na|b\n-|-:\n1|2"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LINKS = "![cat](http://cat.invalid/a.png) [dog](http://dog.invalid/)"
PAGE_SCRIPTS = {cue: SCRIPTS[cue] for cue in ("/hello", "/ponder", "/count")} | {
    "/format": FORMATTED,
    "/markup": [MARKUP, " ", LINKS],
    "/forever": ["tick", " tock\n\n", ...],
}
GIVE_FILE = """async ([how, name, data]) => {
    const given = new DataTransfer();
    given.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
    const options = { bubbles: true, cancelable: true, dataTransfer: given, clipboardData: given };
    const Kind = how == "drop" ? DragEvent : ClipboardEvent;
    document.activeElement.dispatchEvent(new Kind(how, options));
}"""

expect.set_options(timeout=30_000)


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message")
        self.model = page.get_by_label("Model")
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
        with self.page.expect_response("**/api/tags"):
            self.page.goto(url)
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def say_endlessly(self):
        """The script alone would end after a few seconds."""
        self.page.route(
            "**/page/reply",
            lambda route: route.continue_(post_data=route.request.post_data_json | ENDLESS),
            times=1,
        )
        self.say("/forever")

    def ask(self, text):
        self.say(text)
        expect(self.questions.last).to_have_text(text)
        expect(self.button("Regenerate")).to_be_visible()

    @property
    def sent(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so this must end before any async test."""
    path = shutil.which("chromium")
    assert path, "These tests need chromium on PATH. ./test provides it."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    scripted_checkpoint(folder / "first", PAGE_SCRIPTS, context_length=65536)
    scripted_checkpoint(folder / "second", {"/hello": "Hei."})
    with Server("--models-dir", folder, "--threads", 1, "--max-output-tokens", 65536) as server:
        wait_for(lambda: server.post("/api/generate", model="second")[0] == 200)
        yield server


@pytest.fixture
def chat(browser):
    with browser.new_context(permissions=["clipboard-read"]) as context:
        chat = ChatPage(context.new_page())
        yield chat
    assert chat.errors == []


@contextmanager
def gateway_at(port, server, *flags):
    """Another gateway for the server's Triton. It is killed at the end."""

    def is_ready():
        with suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{url}/health"
            )

    url = f"http://127.0.0.1:{port}"
    with gateway_command(server.grpc_address, "--port", port, *flags) as (process, _):
        wait_for(is_ready).close()
        yield url
        process.kill()


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    expect(chat.page.get_by_label("Temperature")).to_be_empty()
    chat.page.get_by_label("Temperature").fill("0.7")
    chat.page.keyboard.press("Escape")
    chat.ask("/hello")
    chat.box.fill("And /hello")
    chat.page.reload()
    expect(chat.answers).to_have_text(["Hei."])
    expect(chat.box).to_have_value("And /hello")
    expect(chat.model).to_have_value("second")
    expect(chat.facts).to_have_text(re.compile(r"second · 2 tokens.* · first token in [\d.]+ s"))
    chat.box.press("Enter")
    expect(chat.answers).to_have_text(["Hei.", "Hei."])
    request = chat.sent[-1]
    assert (request["model"], request["temperature"]) == ("second", 0.7)
    assert [each["role"] for each in request["messages"]] == ["system", "user", "assistant", "user"]
    assert request["messages"][0]["content"] == "Be brief."


def test_markdown_is_formatted_and_copied_and_thinking_is_folded(chat, server):
    chat.open(server.url).ask("/format")
    expect(chat.answers.get_by_role("heading")).to_have_text("Steps")
    expect(chat.answers.locator("ol[start='3'] li > :is(strong, code)")).to_have_text(
        ["One", "two"]
    )
    expect(chat.answers.locator("td[align=right]")).to_have_text("2")
    expect(chat.answers.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    for name, expected in {"Copy code": CODE, "Copy reply": FORMATTED}.items():
        chat.button(name).click()
        assert chat.page.evaluate("navigator.clipboard.readText()") == expected

    chat.ask("/ponder")
    expect(chat.answers.last).to_have_text("It is four.")
    expect(chat.page.get_by_text("Let me see.")).to_be_hidden()
    chat.page.get_by_text("Thoughts").last.click()
    expect(chat.page.get_by_text("Let me see.")).to_be_visible()


def test_markup_stays_text_and_nothing_is_fetched(chat, server):
    chat.open(server.url).ask(f"{MARKUP} /markup")
    expect(chat.answers).to_have_text(f"{MARKUP} cat dog")
    expect(chat.answers.get_by_role("link")).to_have_text(["cat", "dog"])
    expect(chat.page.locator("img, b")).to_have_count(0)
    paths = {request.url.removeprefix(server.url) for request in chat.requests}
    assert paths == {"/", "/api/tags", "/page/reply"}


def test_pictures_are_attached_pasted_and_dropped(chat, vision_server):
    page = chat.open(vision_server.url).page
    previews = chat.footer.get_by_role("img", name="Attached picture")
    with page.expect_file_chooser() as chooser:
        chat.button("Attach a picture").click()
    photo = as_file(noise(3072, 200), "JPEG")
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo})
    expect(previews).to_have_js_property("naturalWidth", 1536)
    for count, how in enumerate(["paste", "drop"], start=2):
        page.evaluate(GIVE_FILE, [how, "b.png", as_base64(shapes(60, 40))])
        expect(previews).to_have_count(count)
    page.evaluate(GIVE_FILE, ["drop", "notes.pdf", as_base64(b"%PDF-")])
    expect(chat.footer).to_contain_text("notes.pdf is not a picture")
    chat.button("Remove picture").click()
    page.reload()
    expect(previews).to_have_count(2)

    chat.say("What is this?")
    expect(chat.facts).to_contain_text("first token")
    expect(page.locator(".question img")).to_have_count(2)
    expect(previews).to_have_count(0)
    kinds = [part["type"] for part in chat.sent[0]["messages"][0]["content"]]
    assert kinds == ["image_url", "image_url", "text"]


def test_a_model_that_reads_only_text_says_so_of_a_picture(chat, server):
    expect(chat.open(server.url).model).to_have_value("first")
    chat.page.evaluate(GIVE_FILE, ["paste", "b.png", as_base64(shapes(60, 40))])
    expect(chat.footer).to_contain_text("first reads only text")


def test_a_key_is_asked_for_without_taking_the_focus_or_changing_the_model(chat, server):
    (port,) = free_ports(1)
    with gateway_at(port, server, "--api-key", "right") as url:
        key, form = chat.open(url).page.get_by_label("API key"), chat.page.locator("#keyForm")
        expect(form).to_contain_text("This server needs an API key.")
        key.fill("wröng ✓")
        chat.box.click()
        expect(form).to_contain_text("That key was not accepted.")
        expect(chat.box).to_be_focused()
        key.fill(" right ")
        key.press("Enter")
        expect(form).to_be_hidden()
        expect(chat.box).to_be_focused()

        chat.model.select_option("second")
        chat.page.reload()
        expect(chat.model.get_by_role("option")).to_have_count(2)
        chat.page.evaluate("sessionStorage.clear()")
        chat.page.reload()
        key.fill("right")
        key.press("Enter")
        expect(form).to_be_hidden()
        chat.ask("/hello")
        expect(chat.answers).to_have_text("Hei.")
        expect(chat.facts).to_contain_text("second")


def test_a_prompt_shows_its_progress_and_is_kept_when_it_is_stopped(chat, narrow_server):
    chat.open(narrow_server.url).say(long := "~" * 60_000)
    progress = re.compile(r"Reading the prompt: [1-9][\d,]* of 60,0\d\d tokens")
    expect(chat.page.locator(".waiting")).to_have_text(progress)
    chat.box.fill("The next one")
    chat.page.keyboard.press("Tab")
    expect(chat.button("Stop")).to_be_focused()
    chat.page.keyboard.press("Enter")
    expect(chat.button("Retry")).to_be_visible()
    expect(chat.box).to_be_focused()
    expect(chat.box).to_have_value("The next one")
    expect(chat.questions).to_have_text([long])
    wait_for(lambda: narrow_server.get("/load")[1] == {"server_load": 0})


def test_a_growing_reply_can_be_scrolled_back_stopped_and_reloaded(chat, server):
    chat.open(server.url).say_endlessly()
    first, later = (chat.answers.locator(f"p:nth-child({place})") for place in (1, 60))
    expect(later).to_be_attached()
    expect(first).not_to_be_in_viewport()
    chat.page.locator("main").evaluate("(main) => main.scrollTo(0, 0)")
    expect(first).to_be_in_viewport()
    chat.box.press("Escape")
    expect(chat.facts).to_contain_text("stopped")
    expect(first).to_be_in_viewport()
    chat.button("Regenerate").click()
    expect(chat.facts).not_to_contain_text("stopped")
    expect(later).to_be_attached()
    chat.page.reload()
    chat.button("Previous reply").click()
    expect(later).to_have_text("tick tock")


def test_the_page_follows_a_server_that_dies_and_returns_with_other_models(
    chat, server, scripted_server
):
    (port,) = free_ports(1)
    with gateway_at(port, server) as url:
        chat.open(url).say_endlessly()
        expect(chat.answers).to_contain_text("tick tock")
    expect(chat.problem).to_have_text(re.compile("The connection to the server was lost"))
    expect(chat.footer).to_contain_text("The server cannot be reached.")
    expect(chat.answers).to_contain_text("tick tock")
    with gateway_at(port, scripted_server):
        expect(chat.footer).to_contain_text("no longer has first, so scripted will answer")
        expect(chat.model.get_by_role("option")).to_have_text(["scripted"])
        chat.button("Retry").click()
        expect(chat.facts).to_have_text(re.compile(r"scripted · \d+ token"))
        expect(chat.page.get_by_role("alert")).to_have_count(0)


def test_a_double_click_sends_once_and_stops_nothing(chat, server):
    held = []
    chat.open(server.url).page.route("**/page/reply", lambda route: held.append(route))
    chat.box.fill("/count")
    chat.button("Send").dblclick()
    expect(chat.page.locator(".waiting")).to_be_visible()
    wait_for(lambda: chat.page.title() and held)[0].continue_()
    expect(chat.button("Regenerate")).to_be_visible()
    expect(chat.answers).to_have_text(["5 6 7 8 9"])
    assert len(chat.sent) == 1

    chat.say("/hello")
    chat.button("New chat").click()
    expect(chat.button("Send")).to_be_visible()
    expect(chat.box).to_have_value("")
    expect(chat.questions).to_have_count(0)
    chat.page.go_back()
    expect(chat.questions).to_have_text(["/count", "/hello"])
    expect(chat.facts).to_contain_text("stopped")


def test_earlier_chats_are_opened_searched_and_deleted_in_every_tab(chat, server):
    chat.open(server.url).ask("/hello")
    other = ChatPage(chat.page.context.new_page()).open(server.url)
    other.ask("/count")
    expect(chat.chats).to_have_text(["/count", "/hello"])
    chat.box.fill("A draft")
    chat.chats.first.click()
    expect(chat.answers).to_have_text(["5 6 7 8 9"])
    expect(chat.box).to_have_value("")
    chat.button("Delete /count").click()
    expect(other.questions).to_have_count(0)
    chat.button("Undo").click()
    expect(other.chats).to_have_count(2)
    chat.page.get_by_label("Search chats").fill("THERE")
    chat.chats.click()
    expect(chat.box).to_have_value("A draft")


def test_a_reply_is_regenerated_and_a_question_edited(chat, server):
    chat.open(server.url).ask("/hello")
    chat.model.select_option("second")
    chat.button("Regenerate").click()
    expect(chat.answers).to_have_text(["Hei."])
    assert len(chat.sent[-1]["messages"]) == 1
    chat.button("Previous reply").click()
    expect(chat.answers).to_have_text(["Hello there."])
    chat.button("Edit").click()
    expect(chat.box).to_have_value("/hello")
    expect(chat.questions).to_have_count(0)


def test_a_chat_goes_on_past_the_context_and_says_what_it_left_out(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.say("~" * 5000)
    expect(chat.problem).to_contain_text("too long for the model")
    chat.ask("/hello")
    expect(chat.facts).to_contain_text("the oldest messages no longer fit")


def test_a_phone_has_a_header_of_one_line_and_nothing_too_wide(chat, server):
    chat.page.set_viewport_size({"width": 320, "height": 600})
    chat.open(server.url).ask("w" * 200 + "/format")
    assert chat.page.locator("header").bounding_box()["height"] < 60
    overflow = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).length"
    assert chat.page.locator("html, header, main").evaluate_all(overflow) == 0
    expect(chat.button("Regenerate")).to_be_in_viewport()
    expect(chat.chats).to_be_hidden()
    chat.button("Earlier chats").click()
    expect(chat.chats).to_be_visible()
