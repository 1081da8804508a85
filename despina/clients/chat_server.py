"""The calls that `despina chat` makes. They block, so that Ctrl-C simply interrupts them."""

import json
import secrets
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, NamedTuple
from urllib.error import HTTPError

from despina.clients.settings import ClientSettings
from despina.errors import SetupError
from despina.protocol.limits import MAX_REQUEST_BYTES

# A model that loads on first use may be silent for minutes.
_TIMEOUT_SECONDS = 600
_MAX_ERROR_BYTES = 4096
_JSON = "application/json"


class Chunk(NamedTuple):
    reasoning: str
    text: str
    finish_reason: str | None
    num_tokens: int | None


class ChatServer:
    """Every failure is a SetupError."""

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        # A proxy that is meant for the internet would not reach a server on this machine.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def tasks(self) -> dict[str, str | None]:
        """Each model's, in the server's order. Other servers do not tell them."""
        with self._call("models") as response:
            return {str(each["id"]): each.get("task") for each in json.load(response)["data"]}

    def chat(self, body: dict[str, Any]) -> Iterator[Chunk]:
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        if len(data) > MAX_REQUEST_BYTES:
            raise SetupError(
                f"In base64, the chat's files come to more than {MAX_REQUEST_BYTES >> 20} MiB. "
                "Send smaller ones, or /clear."
            )
        return self._stream("chat/completions", data.encode(), _JSON)

    def transcribe(self, recording: bytes, fields: dict[str, Any]) -> Iterator[Chunk]:
        boundary = secrets.token_hex(16)
        texts = {name: str(value).encode() for name, value in fields.items()}
        parts = [
            f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode() + data
            for name, data in (texts | {"stream": b"true", "file": recording}).items()
        ]
        form = b"\r\n".join([*parts, f"--{boundary}--\r\n".encode()])
        return self._stream(
            "audio/transcriptions", form, f"multipart/form-data; boundary={boundary}"
        )

    def _stream(self, route: str, data: bytes, content_type: str) -> Iterator[Chunk]:
        with self._call(route, data, content_type) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    yield _read_chunk(json.loads(line.removeprefix(b"data:")))
        raise SetupError("The connection was lost before the reply ended.")

    @contextmanager
    def _call(
        self, route: str, data: bytes | None = None, content_type: str = _JSON
    ) -> Iterator[HTTPResponse]:
        url, key = self._settings.url, self._settings.api_key
        try:
            request = urllib.request.Request(f"{self._settings.api_url}/{route}", data)
            request.add_header("Content-Type", content_type)
            if key:
                request.add_unredirected_header("Authorization", f"Bearer {key.get_secret_value()}")
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except HTTPError as refusal:
            raise SetupError(_explain(refusal)) from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise SetupError(
                f"Cannot reach {url}: {reason}. Start `despina serve`, or set --url."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SetupError(f"{url} does not answer as OpenAI's API does. Check --url.") from None


def _read_chunk(chunk: dict[str, Any]) -> Chunk:
    if "error" in chunk:
        raise SetupError(chunk["error"]["message"])
    if "choices" not in chunk:  # A transcript's. The last has no delta, but the whole text again.
        return Chunk("", chunk.get("delta", ""), None, None)
    choice = chunk["choices"][0] if chunk["choices"] else {"delta": {}}
    return Chunk(
        reasoning=choice["delta"].get("reasoning_content") or "",
        text=choice["delta"].get("content") or "",
        finish_reason=choice.get("finish_reason"),
        num_tokens=(chunk.get("usage") or {}).get("completion_tokens"),
    )


def _explain(refusal: HTTPError) -> str:
    if refusal.code == 401:
        return "The server wants a valid API key. Give it with --api-key."
    try:
        return str(json.loads(refusal.read(_MAX_ERROR_BYTES))["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return f"The server answered {refusal.code}. Check --url."
