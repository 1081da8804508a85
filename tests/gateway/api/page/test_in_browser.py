"""The page in headless Chromium, in front of real servers."""

import json
import re
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateway import gateway_command
from tests.support.page import ChatPage, launch
from tests.support.pdfs import text_pdf
from tests.support.pictures import as_base64, as_file, as_video, noise, shapes
from tests.support.ports import free_ports
from tests.support.scripted import THINKING_CHATML, scripted_checkpoint
from tests.support.scripts import SCRIPTS
from tests.support.server import Server, wait_for
from tests.support.sounds import wav
from tests.support.speech import chirps

CODE = 'if a < b:\n    print("é")'
FORMATTED = f"# Steps\n\n3. **One**\n4. `two`\n\n```python\n{CODE}\n```\n\na|b\n-|-:\n1|2"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LINKS = "![cat](http://cat.invalid/a.png) [dog](http://dog.invalid/)"
LITERAL = r"2*3*4 = 24, __init__, C:\me\.cache and \(x^2\)"
PAGE_SCRIPTS = {cue: SCRIPTS[cue] for cue in ("/hello", "/ponder", "/count")} | {
    "/format": FORMATTED,
    "/markup": [MARKUP, " ", LINKS],
    "/forever": ["tick", " tock\n\n", ...],
    "/program": ["```python\n", "def f():", " pass\n", "```"],
    "/literal": LITERAL,
    "/year": "1945.",
    "/wars": "1945. Peace\n1914. War",
}
#: As Mistral's and Gemma's templates have it.
ALTERNATING = """{%- for message in messages if message.role != 'system' %}
{%- if (message.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}
{%- endif %}{%- endfor %}"""
#: All that the page of that commit left in a browser, after some use.
STORED = Path(__file__).parents[3] / "data/page_0a7f6d1.json"
STORE_AS_RELEASED = """async ({ chats, values }) => {
    Object.assign(localStorage, values);
    const opening = indexedDB.open("despina");
    opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("chats", { keyPath: "id" });
        for (const chat of chats) store.put(chat);
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
}"""
#: Until `finishReading()`, as if the photograph were huge.
READ_SLOWLY = """() => {
    const [read, gate] = [createImageBitmap, Promise.withResolvers()];
    window.finishReading = gate.resolve;
    window.createImageBitmap = (file) => gate.promise.then(() => read(file));
}"""


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, so this must end before any async test."""
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    scripted_checkpoint(folder / "first", PAGE_SCRIPTS, context_length=65536)
    strict = ALTERNATING + THINKING_CHATML
    scripted_checkpoint(folder / "second", {"/hello": "Hei."}, chat_template=strict)
    flags = ("--threads", 1, "--max-output-tokens", 65536, "--enable-admin-endpoints")
    with Server("--models-dir", folder, *flags) as server:
        wait_for(lambda: server.post("/api/generate", model="second")[0] == 200)
        yield server


@pytest.fixture
def chat(browser):
    with browser.new_context() as context:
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
    expect(chat.answers.locator("li[value] > :is(strong, code)")).to_have_text(["One", "two"])
    expect(chat.answers.locator("td[align=right]")).to_have_text("2")
    expect(chat.answers.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    shown = [chat.box, *(chat.answers.get_by_text(each, exact=True) for each in ("if", '"é"'))]
    assert len({each.evaluate("(each) => getComputedStyle(each).color") for each in shown}) == 3
    for name, expected in {"Copy code": CODE, "Copy reply": FORMATTED}.items():
        chat.button(name).click()
        assert chat.paste() == expected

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
    assert paths == {"/", "/page/models", "/page/reply"}


def test_pictures_are_attached_pasted_and_dropped(chat, vision_server):
    page = chat.open(vision_server.url).page
    previews = chat.footer.get_by_role("img", name="Attached picture")
    with page.expect_file_chooser() as chooser:
        chat.button("Attach a file").click()
    photo = as_file(noise(3072, 200), "JPEG")
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo})
    expect(previews).to_have_js_property("naturalWidth", 1536)
    for count, how in enumerate(["paste", "drop"], start=2):
        chat.give_file(how, "b.png", as_base64(shapes(60, 40)))
        expect(previews).to_have_count(count)
    chat.give_file("drop", "notes.zip", as_base64(b"PK\0"))
    expect(chat.footer).to_contain_text("notes.zip is not a picture")
    chat.button("Remove picture").click()
    page.reload()
    expect(previews).to_have_count(2)

    chat.say("What is this?")
    expect(chat.facts).to_contain_text("first token")
    expect(page.locator(".question img")).to_have_count(2)
    expect(previews).to_have_count(0)
    kinds = [part["type"] for part in chat.sent[0]["messages"][0]["content"]]
    assert kinds == ["image_url", "image_url", "text"]


def test_files_go_to_a_model_that_reads_them_and_outlast_a_reload(chat, hearing_server):
    expect(chat.open(hearing_server.url).model).to_have_value("gemma")
    chat.add_to_requests({"max_tokens": 1, "min_tokens": 1})
    chat.give_file("drop", "a.mp4", as_base64(as_video([noise(16, 16)])), "video/mp4")
    chat.give_file("drop", "b.wav", as_base64(wav(chirps(1))), "audio/wav")
    chat.give_file("drop", "c.pdf", as_base64(text_pdf(["A"])))
    chat.give_file("paste", "<b>.ts", as_base64("let é;".encode()), "video/mp2t")
    chat.give_file("drop", "e.txt", as_base64(b"Unwanted"))
    chat.button("Remove e.txt").click()
    chat.ask("What are these?")
    chat.reload()
    labels = chat.page.locator(".question .file")
    expect(labels).to_have_text(["videoa.mp4", "recordingb.wav", "documentc.pdf", "document<b>.ts"])
    chat.button("Edit").click()
    chat.button("Remove c.pdf").click()
    chat.ask("And now?")
    first, second = (each["messages"][0]["content"] for each in chat.sent)
    assert [part["type"] for part in first] == ["video_url", "audio_url", "file", "file", "text"]
    assert second[:3] == [*first[:2], first[3]]


def test_a_speech_model_writes_down_a_recording(chat, hearing_server):
    chat.open(hearing_server.url).model.select_option("whisper")
    chat.give_file("drop", "a.txt", as_base64(b"Words"))
    expect(chat.footer).to_contain_text("whisper only writes down recordings")
    chat.say("Hello")
    expect(chat.problem).to_contain_text("one recording at a time")
    for samples, says in [(chirps(3), "first token"), (0 * chirps(3), "no speech was heard")]:
        chat.give_file("drop", "talk.wav", as_base64(wav(samples)), "audio/wav")
        chat.say("")
        expect(chat.facts).to_contain_text(says)


def test_a_model_that_reads_only_text_takes_documents_and_says_so_of_the_rest(chat, server):
    expect(chat.open(server.url).model).to_have_value("first")
    chat.give_file("paste", "b.png", as_base64(shapes(60, 40)))
    expect(chat.footer).to_contain_text("first reads only text")
    chat.give_file("drop", "b.wav", as_base64(wav(chirps(1))), "audio/wav")
    expect(chat.footer).to_contain_text("first cannot hear")
    chat.ask("/year")
    chat.button("New chat").click()
    chat.give_file("drop", "cue.pdf", as_base64(text_pdf(["/hello"])))
    expect(chat.button("Remove cue.pdf")).to_be_visible()
    chat.chats.click()
    chat.button("New chat").click()
    chat.say("")
    expect(chat.answers).to_have_text(["Hello there."])
    expect(chat.chats.first).to_have_text("cue.pdf")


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
    chat.button("Stop").press("Escape")
    expect(chat.facts).to_contain_text("stopped")
    expect(chat.box).to_be_focused()
    expect(first).to_be_in_viewport()
    chat.button("Regenerate").click()
    expect(chat.facts).not_to_contain_text("stopped")
    expect(later).to_be_attached()
    chat.reload()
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
    expect(chat.footer).to_contain_text("reply was stopped")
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

    chat.box.fill("A draft")
    chat.button("Edit").click()
    expect(chat.box).to_have_value("/hello")
    chat.box.fill("Now /hello")
    chat.button("New chat").click()
    chat.chats.click()
    chat.reload()
    expect(chat.answers).to_have_text(["Hello there."])
    expect(chat.box).to_have_value("Now /hello")
    chat.box.press("Enter")
    expect(chat.answers).to_have_text(["Hei."])
    expect(chat.questions).to_have_text(["Now /hello"])
    assert chat.context == ["Now /hello"]
    expect(chat.box).to_have_value("A draft")

    chat.button("Previous reply").click()
    expect(chat.questions).to_have_text(["/hello"])
    chat.button("Edit").click()
    chat.button("Cancel").click()
    expect(chat.box).to_have_value("A draft")


def test_a_chat_goes_on_past_the_context_and_says_what_it_left_out(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.ask("~" * 2100 + "/hello")
    chat.ask("+" * 2100 + "/hello")
    expect(chat.facts).to_contain_text("the oldest messages no longer fit")


def test_a_refused_question_is_not_sent_again(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.ask("/hello")
    chat.say("~" * 5000)
    expect(chat.problem).to_contain_text("too long for the model")
    expect(chat.facts).to_contain_text("not sent with later ones")
    chat.ask("And /hello")
    assert chat.context == ["/hello", "Hei.", "And /hello"]
    expect(chat.facts).not_to_contain_text("no longer fit")


def test_a_question_without_an_answer_is_no_trouble_where_roles_must_alternate(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.ask("This gets no word.")
    chat.ask("/hello")
    assert chat.context == ["This gets no word.", "/hello"]
    expect(chat.answers.last).to_have_text("Hei.")


def test_a_good_answer_outlasts_a_regeneration_that_fails(chat, server):
    chat.open(server.url).model.select_option("second")
    chat.ask("/hello")
    chat.page.route("**/page/reply", lambda route: route.abort(), times=1)
    chat.button("Regenerate").click()
    expect(chat.footer).to_contain_text("cannot be reached. The earlier reply stays.")
    expect(chat.answers).to_have_text(["Hei."])
    chat.ask("And /hello")
    assert chat.context == ["/hello", "Hei.", "And /hello"]


def test_two_tabs_write_to_one_chat_and_both_are_kept(chat, server):
    chat.open(server.url).say_and_pause("/program", "def f():")
    other = chat.another_tab()
    other.model.select_option("second")
    other.ask("/hello")
    expect(chat.answers.nth(1)).to_have_text("Hei.")
    chat.go_on()
    other.reload()
    for tab in (chat, other):
        expect(tab.questions).to_have_text(["/program", "/hello"])
        expect(tab.answers).to_contain_text(["def f(): pass", "Hei."])
        expect(tab.model).to_have_value("second")


def test_each_tab_has_its_own_draft_and_leaves_it_when_it_closes(chat, server):
    chat.open(server.url).box.fill("Mine")
    chat.page.reload()
    expect(chat.box).to_have_value("Mine")
    other = chat.another_tab()
    expect(other.box).to_have_value("")
    other.box.fill("Yours")
    chat.page.reload()
    expect(chat.box).to_have_value("Mine")
    other.page.close(run_before_unload=True)
    wait_for(lambda: chat.page.evaluate("localStorage['despina.draft.new']"))
    expect(chat.another_tab().box).to_have_value("Yours")


def test_code_is_copied_while_it_grows(chat, server):
    chat.open(server.url).say_and_pause("/program", "def f():")
    chat.button("Copy code").hover()
    chat.page.mouse.down()
    chat.go_on()
    chat.page.mouse.up()
    assert chat.paste() == "def f(): pass"


def test_a_picture_that_is_still_being_read_goes_with_its_question(chat, vision_server):
    chat.open(vision_server.url).page.evaluate(READ_SLOWLY)
    chat.give_file("drop", "b.png", as_base64(shapes(60, 40)))
    chat.say("What is this?")
    expect(chat.footer.get_by_text("Reading the file")).to_be_visible()
    chat.page.evaluate("finishReading()")
    expect(chat.facts).to_contain_text("first token")
    kinds = [part["type"] for part in chat.sent[0]["messages"][0]["content"]]
    assert kinds == ["image_url", "text"]


def test_an_older_chat_is_opened_by_keyboard_and_keeps_its_system_prompt_to_itself(chat, server):
    chat.open(server.url).set_system_prompt("Be brief.")
    chat.ask("/hello")
    chat.button("New chat").click()
    expect(chat.page.get_by_text("System prompt: Be brief.")).to_be_visible()
    chat.set_system_prompt("")
    chat.chats.press("Enter")
    expect(chat.answers).to_have_text(["Hello there."])
    expect(chat.box).to_be_focused()
    chat.model.select_option("second")
    chat.button("New chat").click()
    chat.ask("/hello")
    assert (chat.sent[-1]["model"], chat.context) == ("second", ["/hello"])


def test_a_model_that_has_to_be_loaded_says_so(chat, server):
    held = []
    chat.open(server.url).page.route("**/page/reply", lambda route: held.append(route))
    chat.model.select_option("second")
    assert server.post("/api/generate", model="second", keep_alive=0)[0] == 200
    wait_for(lambda: "second" not in server.get("/v1/status")[1]["loaded_models"])
    chat.say("/hello")
    expect(chat.page.locator(".waiting")).to_have_text("Loading second…")
    wait_for(lambda: chat.page.title() and held)[0].continue_()
    expect(chat.button("Regenerate")).to_be_visible()
    with chat.page.expect_response("**/page/models"):
        chat.say("/hello")
    expect(chat.page.locator(".waiting").last).to_have_text("Waiting for the model…")


def test_what_the_first_release_with_chats_stored_opens_whole(chat, server):
    stored = json.loads(STORED.read_text(encoding="utf-8"))
    chat.page.goto(f"{server.url}/v1/absent")
    chat.page.evaluate(STORE_AS_RELEASED, stored)
    expect(chat.open(server.url).box).to_have_value("A new draft")
    expect(chat.chats).to_have_text(["An empty chat", "/year", "/format"])
    chat.chats.first.click()
    expect(chat.box).to_have_value("/count")

    chat.chats.nth(1).click()
    expect(chat.answers.locator("ol")).to_have_attribute("start", "1945")
    expect(chat.page.locator(".question img")).to_have_js_property("naturalWidth", 60)
    expect(chat.footer.get_by_role("img", name="Attached picture")).to_be_visible()

    chat.chats.last.click()
    expect(chat.answers.locator("pre")).to_have_text(CODE)
    expect(chat.page.get_by_text("Let me see.")).to_be_attached()
    expect(chat.box).to_have_value("An old draft")
    chat.button("Previous reply").click()
    chat.ask("/hello")
    exchanges = ["/format", FORMATTED, "/ponder", "It is four.", "/hello", "Hello there."]
    assert chat.context == ["Be brief.", *exchanges, "/hello"]
    assert (chat.sent[-1]["model"], chat.sent[-1]["temperature"]) == ("second", 0.3)
    chat.page.reload()
    expect(chat.questions).to_have_text(["/format", "/ponder", "/hello", "/hello"])
    chat.button("Next reply").click()
    expect(chat.answers.nth(2)).to_have_text("Hei.")


def test_what_the_model_wrote_is_shown_whole_on_a_phone(chat, server):
    chat.page.set_viewport_size({"width": 320, "height": 600})
    chat.open(server.url)
    for cue in ("/literal", "/year", "/wars"):
        chat.ask(cue)
    expect(chat.answers).to_have_text([LITERAL, "1945.", "PeaceWar"])
    item = chat.answers.get_by_role("listitem").last
    expect(item).to_have_attribute("value", "1914")
    number_width = item.evaluate("(item) => parseFloat(getComputedStyle(item).fontSize) * 2.5")
    assert item.bounding_box()["x"] - chat.answers.last.bounding_box()["x"] > number_width


def test_a_phone_names_models_without_their_publisher(chat, server):
    ids = ["HuggingFaceTB/SmolLM2-135M-Instruct", "one/same", "other/same"]
    chat.page.route("**/page/models", lambda route: route.fulfill(json=[{"id": i} for i in ids]))
    chat.page.set_viewport_size({"width": 320, "height": 600})
    expect(chat.open(server.url).model).to_have_value(ids[0])
    expect(chat.model.get_by_role("option")).to_have_text(["SmolLM2-135M-Instruct", *ids[1:]])
    assert chat.model.bounding_box()["width"] > 140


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


def test_asking_while_triton_restarts_gets_plain_words(chat, server):
    chat.open(server.url).ask("/hello")
    supervisor, triton = psutil.Process(server.process.pid), server.triton
    supervisor.suspend()
    try:
        triton.kill()
        wait_for(lambda: not server.is_healthy())
        chat.say("/count")
        expect(chat.problem).to_have_text(
            "The model is not running at the moment. "
            "The gateway has no connection to Triton. Try again shortly."
        )
    finally:
        supervisor.resume()
    wait_for(server.is_healthy)
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["Hello there.", "5 6 7 8 9"])
