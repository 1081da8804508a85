"""Does the chat page's main jobs in Firefox, which the suite's Playwright cannot drive.

    .venv/bin/python -m scripts.checks.firefox

It needs firefox-esr, and speaks WebDriver BiDi to it. One model is scripted, and one sees.
"""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import aiohttp

from tests.support.gateway import eventually
from tests.support.pdfs import text_pdf
from tests.support.pictures import as_file, noise
from tests.support.scripted import scripted_checkpoint
from tests.support.server import Server, wait_for
from tests.support.towers import write_seeing

SCRIPTS = {"/hello": "Hello there.", "/code": "```python\ndef f(): pass\n```"}


class Tab:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._context = ""

    async def call(self, method: str, **params: Any) -> Any:
        await self._socket.send_json({"id": 1, "method": method, "params": params})
        answer = await self._socket.receive_json()
        assert answer["type"] == "success", answer
        return answer["result"]

    async def open(self, url: str) -> None:
        self._context = (await self.call("browsingContext.create", type="window"))["context"]
        await self.call("browsingContext.navigate", context=self._context, url=url, wait="complete")
        await self.shows("#model option", "scripted", "seeing")

    async def reload(self) -> None:
        await self.call("browsingContext.reload", context=self._context, wait="complete")

    async def evaluate(self, expression: str) -> Any:
        target = {"context": self._context}
        done = await self.call(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        return done["result"].get("value")

    async def type(self, text: str) -> None:
        keys = text.replace("\n", "\ue007")
        actions = [{"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")]
        source = {"type": "key", "id": "keys", "actions": actions}
        await self.call("input.performActions", context=self._context, actions=[source])

    async def attach(self, file: Path) -> None:
        locator = {"type": "css", "value": "#files"}
        found = await self.call(
            "browsingContext.locateNodes", context=self._context, locator=locator
        )
        element = {"sharedId": found["nodes"][0]["sharedId"]}
        await self.call("input.setFiles", context=self._context, element=element, files=[str(file)])

    async def shows(self, selector: str, *texts: str) -> None:
        async def has_them() -> bool:
            found = f"[...document.querySelectorAll({selector!r})]"
            text_of = "(each) => each.matches('#draft') ? each.value : each.textContent"
            read = f"JSON.stringify({found}.map({text_of}))"
            return json.loads(await self.evaluate(read)) == list(texts)

        await eventually(has_them)
        print(f"{selector}: {texts}", flush=True)

    async def ask(self, text: str, *questions: str) -> None:
        await self.type(f"{text}\n")
        await self.shows(".question p", *questions)
        await self.shows("#send:not([hidden])", "Send")


async def check(address: str, url: str, folder: Path) -> None:
    async with aiohttp.ClientSession() as http, http.ws_connect(address) as socket:
        one, other = Tab(socket), Tab(socket)
        await one.call("session.new", capabilities={})
        await one.open(url)
        await one.ask("/code", "/code")
        await one.shows(".code .keyword", "def", "pass")
        await one.type("A draft")
        await one.reload()
        await one.shows("#draft", "A draft")
        await one.evaluate("document.querySelector('[data-part=edit]').click()")
        await one.ask(" /hello", "/code /hello")
        await one.shows(".answer", "Hello there.")
        await one.shows("[data-part=version]", "2 of 2")

        await other.open(await one.evaluate("location.href"))
        await other.ask("/hello", "/code /hello", "/hello")
        await one.shows(".answer", "Hello there.", "Hello there.")
        await one.shows("#draft", "A draft")
        await check_files(Tab(socket), url, folder)


async def check_files(tab: Tab, url: str, folder: Path) -> None:
    (document := folder / "cue.pdf").write_bytes(text_pdf(["/hello"]))
    await tab.open(url)
    await tab.attach(document)
    await tab.type("\n")
    await tab.shows(".answer", "Hello there.")
    await tab.reload()
    await tab.shows(".question .file", "documentcue.pdf")

    (photo := folder / "photo.jpg").write_bytes(as_file(noise(4000, 3000), "JPEG"))
    await tab.open(url)
    await tab.evaluate("model.value = 'seeing'; model.dispatchEvent(new Event('change'))")
    await tab.attach(photo)
    await tab.ask("What is this?", "What is this?")  # While the photo is still being read.
    await tab.shows(".question img", "")
    await tab.shows("[role=alert]:not(:empty)")


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        model = scripted_checkpoint(Path(name, "scripted"), SCRIPTS)
        seeing = write_seeing(Path(name, "seeing"), "gemma4-e")
        (profile := Path(name, "profile")).mkdir()
        # So that it calls nothing outside.
        (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')
        flags = ["--headless", "--profile", str(profile), "--remote-debugging-port", "0"]
        with subprocess.Popen(["firefox-esr", *flags]) as firefox:
            try:
                with Server(model, seeing, "--threads", 1, "--max-output-tokens", 32) as server:
                    wait_for((listing := profile / "WebDriverBiDiServer.json").exists)
                    port = json.loads(listing.read_text())["ws_port"]
                    asyncio.run(check(f"ws://127.0.0.1:{port}/session", server.url, Path(name)))
            finally:
                firefox.terminate()


if __name__ == "__main__":
    main()
