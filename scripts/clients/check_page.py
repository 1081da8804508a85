"""The page at /, in headless Chromium: a reply, markup that stays text, Stop, and an error."""

import os
import re
import shutil
import sys

from playwright.sync_api import Page, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=60_000)


def say(page: Page, text: str, **options: object) -> None:
    """Sends a message. `options` join the page's request, to make the model say what is needed."""
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | options),
        times=1,
    )
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def check(page: Page) -> None:
    reply, speed = page.locator(".text").last, page.locator(".speed").last
    send, alert = page.get_by_role("button", name="Send"), page.get_by_role("alert")

    page.goto(os.environ["OPENAI_BASE_URL"].removesuffix("v1"), wait_until="networkidle")
    if (key := page.get_by_label("API key")).is_visible():
        key.fill(os.environ["OPENAI_API_KEY"])
        key.press("Enter")
    expect(page.get_by_label("Model")).to_have_value(os.environ["MODEL"])

    say(page, "What is the capital of France?", temperature=0)
    expect(reply).to_contain_text("Paris")
    expect(speed).to_have_text(re.compile(r"first token in \d+ ms · \d+ tokens · [\d.]+ tokens/s"))
    expect(send).to_be_visible()

    say(page, f"Repeat this: {MARKUP}", guided_choice=[MARKUP])
    expect(reply).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
    expect(send).to_be_visible()

    say(page, "Tell me a long story.", ignore_eos=True)
    expect(reply).to_have_text(re.compile(r"(\S+\s+){30}"))
    page.get_by_role("button", name="Stop").click()
    expect(speed).to_contain_text("stopped")

    say(page, "This one is refused.", n=0)
    expect(alert).to_contain_text("Invalid 'n'")
    expect(page.get_by_label("Message")).to_have_value("This one is refused.")


browser_path = shutil.which("chromium") or shutil.which("google-chrome")
if not browser_path:
    sys.exit("This check needs chromium or google-chrome on PATH.")
with sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=browser_path).new_page()
    check(tab)
    if screenshot := os.environ.get("PAGE_SCREENSHOT"):
        tab.screenshot(path=screenshot)
