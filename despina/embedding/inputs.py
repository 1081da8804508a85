"""Makes a text, or a list of ids, into tokens that the graph can take."""

from collections.abc import Sequence
from pathlib import Path

from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.embedding import EncoderFormat
from despina.protocol.calls import Shaping
from despina.protocol.limits import MAX_EMBEDDED_CHARS
from despina.text.tokenizer import Tokenizer

_USUAL_MOST_CHARS_PER_TOKEN = 8
#: Cutting a text in mid-word changes fewer of its last tokens than this.
_UNSETTLED_TOKENS = 128


class InputReader:
    """Safe to share between threads. `name` is what an error calls the input."""

    def __init__(self, folder: Path, form: EncoderFormat) -> None:
        self._form = form
        self._tokenizer = Tokenizer.load(folder)
        self._opening, self._closing = _special_tokens(self._tokenizer)

    def read(self, given: str | Sequence[int], shaping: Shaping, name: str) -> list[int]:
        limit = self._limit(shaping.truncate_prompt_tokens)
        opening, closing = (
            (self._opening, self._closing) if shaping.add_special_tokens else ([], [])
        )
        room = limit - len(opening) - len(closing)
        if room < 1:
            raise invalid(
                f"A length of {limit} leaves no room beside the model's special tokens. Raise it.",
                "truncate_prompt_tokens",
            )
        keeps_end = shaping.truncation_side == "left"
        if isinstance(given, str):
            body, is_whole = self._encode(given, room, keeps_end, name)
        else:
            body, is_whole = _unwrapped(self._checked(given, name), opening, closing), True
        if len(body) > room and shaping.truncate_prompt_tokens is None:
            raise _too_long(name, limit - room + len(body) if is_whole else None, limit)
        tokens = [*opening, *(body[-room:] if keeps_end else body[:room]), *closing]
        if not tokens:
            raise invalid(f"{name} has no tokens. Leave it out.", "input")
        return tokens

    def _limit(self, truncate_to: int | None) -> int:
        longest = self._form.context_length
        if truncate_to is None or truncate_to == -1:
            return longest
        if not 0 < truncate_to <= longest:
            raise invalid(
                f"truncate_prompt_tokens must be from 1 to {longest:,}, or -1 for {longest:,}.",
                "truncate_prompt_tokens",
            )
        return truncate_to

    def _encode(self, text: str, room: int, keeps_end: bool, name: str) -> tuple[list[int], bool]:
        """Reads no more of a long text than it takes to overflow `room`. Says if that is all."""
        if len(text) > MAX_EMBEDDED_CHARS:
            raise invalid(f"{name} has over {MAX_EMBEDDED_CHARS:,} characters. Split it.", "input")
        text = self._form.prefix + text
        text = text.lower() if self._form.lowercases else text
        enough = room + _UNSETTLED_TOKENS
        size = enough * _USUAL_MOST_CHARS_PER_TOKEN
        while True:
            piece = text[-size:] if keeps_end else text[:size]
            token_ids = self._tokenizer.encode(piece, add_special_tokens=False)
            if size >= len(text) or len(token_ids) > enough:
                return token_ids, size >= len(text)
            size *= 4

    def _checked(self, token_ids: Sequence[int], name: str) -> list[int]:
        last = self._tokenizer.vocab_size - 1
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id <= last:
                raise invalid(
                    f"{name} holds the token id {token_id}, but this model's ids go from 0 to "
                    f"{last}. Send text, or ids from its own tokenizer. LangChain sends OpenAI's "
                    "ids unless it is given check_embedding_ctx_length=False.",
                    "input",
                )
        return list(token_ids)


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text and after it, such as [CLS] and [SEP]."""
    bare, wrapped = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    start = next(at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare)
    return wrapped[:start], wrapped[start + len(bare) :]


def _unwrapped(token_ids: list[int], opening: list[int], closing: list[int]) -> list[int]:
    """Some clients' ids come with the special tokens, and some without."""
    if token_ids[: len(opening)] == opening:
        token_ids = token_ids[len(opening) :]
    if closing and token_ids[-len(closing) :] == closing:
        token_ids = token_ids[: -len(closing)]
    return token_ids


def _too_long(name: str, count: int | None, limit: int) -> RequestError:
    size = f"{count:,}" if count else f"more than {limit:,}"
    return RequestError(
        ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        f"{name} has {size} tokens but this model's maximum context length is {limit:,} tokens. "
        "Shorten it, or set truncate_prompt_tokens to -1.",
        "input",
    )
