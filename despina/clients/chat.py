"""The `despina chat` command."""

import contextlib
import importlib
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TextIO

from pydantic import Field

from despina.clients.attachments import AttachedFile, typed_path
from despina.clients.chat_server import ChatServer, Chunk
from despina.clients.settings import ClientSettings
from despina.errors import SetupError
from despina.formats.tasks import Task

_HELP = (
    "/attach FILE adds a file to the next message. /clear starts again. Ctrl-C stops a reply. "
    "Ctrl-D or /exit leaves."
)

# Every control character but tab and newline, and the marks that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class ChatSettings(ClientSettings):
    system_prompt: str | None = Field(None, description="A system message to start with.")
    quick: str | None = Field(None, description="Send this one message, print the reply and exit.")
    attach: list[str] = Field(
        [], description="Pictures, videos, recordings, PDFs or text files for the first message."
    )
    temperature: float | None = Field(None, ge=0, le=100, description="Unset: the model's own.")
    max_tokens: int | None = Field(None, ge=1, description="Unset: the server's limit.")


def run(settings: ChatSettings) -> None:
    try:
        conversation = _Conversation(settings)
        conversation.attach(*settings.attach)
        if settings.quick is not None or (settings.attach and conversation.transcribes):
            conversation.ask(settings.quick or "")
        elif sys.stdin.isatty():
            _converse(conversation)
        else:
            for line in filter(str.strip, sys.stdin):
                conversation.ask(line.rstrip("\n"))
            if conversation.attachments:
                conversation.ask("")
    except SetupError as error:
        raise SetupError(_harmless(str(error))) from None


def _converse(conversation: "_Conversation") -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing and history.
    _note(f"Chatting with {conversation.model}. {_HELP}")
    while (line := _read_line()) != "/exit":
        try:
            if line == "/clear":
                conversation.clear()
                _note("The conversation is cleared.")
            elif line.partition(" ")[0] == "/attach":
                _attach(conversation, typed_path(line.removeprefix("/attach").strip()))
            elif line:
                conversation.ask(line)
        except KeyboardInterrupt:
            _note("Stopped.")
        except SetupError as error:
            _note(str(error))


def _attach(conversation: "_Conversation", name: str) -> None:
    if not name:
        raise SetupError("Name the file, as in /attach photo.jpg.")
    conversation.attach(name)
    if conversation.transcribes:
        conversation.ask("")
    else:
        _note(f"{name} goes with the next message.")


def _read_line() -> str:
    try:
        return input("> ").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except EOFError:
        print()
        return "/exit"


class _Conversation:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._server = ChatServer(settings)
        self.model = settings.model or next(iter(self._server.tasks()), "")
        if not self.model:
            raise SetupError(f"{settings.url} lists no model yet. Try again shortly.")
        self.clear()

    @cached_property
    def transcribes(self) -> bool:
        return self._server.tasks().get(self.model) == Task.TRANSCRIBE

    def clear(self) -> None:
        system_prompt = self._settings.system_prompt
        instructions = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._messages: list[dict[str, Any]] = [*instructions]
        self.attachments: list[AttachedFile] = []

    def attach(self, *names: str) -> None:
        self.attachments += map(AttachedFile.read, names)

    def ask(self, question: str) -> None:
        # They are used up even by a refusal, which they could bring on every later question too.
        files, self.attachments = self.attachments, []
        if files and self.transcribes:
            self._transcribe(files, question)
            return
        content = [*(file.as_part() for file in files), {"type": "text", "text": question}]
        messages = [*self._messages, {"role": "user", "content": content if files else question}]
        options = self._settings.model_dump(include={"temperature", "max_tokens"})
        reply = _Reply()
        try:
            reply.show(self._server.chat({"model": self.model, "messages": messages, **options}))
        finally:
            # A reply that began is remembered, even if it is empty or was cut short.
            if reply.first_at:
                self._messages = [*messages, {"role": "assistant", "content": reply.text}]
                print(flush=True)
        _note(reply.summary())

    def _transcribe(self, files: list[AttachedFile], prompt: str) -> None:
        fields = self._settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        fields |= {"model": self.model, "prompt": prompt}
        for file in files:
            reply = _Reply()
            reply.show(self._server.transcribe(file.data, fields))
            print(flush=True)
            if not reply.text:
                _note(f"No speech was heard in {file.path.name}.")


@dataclass
class _Reply:
    """Text goes to standard output and all else to standard error, so that it can be piped."""

    sent_at: float = field(default_factory=time.perf_counter)
    first_at: float = 0
    last_at: float = 0
    text: str = ""
    num_tokens: int = 0
    cut_short: bool = False

    def show(self, chunks: Iterator[Chunk]) -> None:
        for chunk in chunks:
            self.last_at = time.perf_counter()
            self.first_at = self.first_at or self.last_at
            self.num_tokens = chunk.num_tokens or self.num_tokens
            self.cut_short |= chunk.finish_reason == "length"
            if chunk.reasoning:
                _write(sys.stderr, chunk.reasoning, faint=True)
            self.text += chunk.text
            _write(sys.stdout, chunk.text)

    def summary(self) -> str:
        facts = [f"first token in {self.first_at - self.sent_at:.2f} s"]
        if self.num_tokens > 1 and self.last_at > self.first_at:
            rate = (self.num_tokens - 1) / (self.last_at - self.first_at)
            facts += f"{self.num_tokens} tokens", f"{rate:.1f} tokens/s"
        if self.cut_short:
            facts.append("cut at the length limit")
        return f"[{', '.join(facts)}]"


def _note(text: str) -> None:
    _write(sys.stderr, f"{text}\n", faint=True)


def _write(stream: TextIO, text: str, faint: bool = False) -> None:
    text = _harmless(text).encode(stream.encoding, "replace").decode(stream.encoding)
    stream.write(f"\x1b[2m{text}\x1b[0m" if faint and stream.isatty() else text)
    stream.flush()


def _harmless(text: str) -> str:
    """Spells out whatever a terminal would obey. A carriage return is only dropped."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))
