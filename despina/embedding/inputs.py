"""Makes a text, a pair of texts or a list of ids into tokens that the graph can take."""

from collections.abc import Sequence
from pathlib import Path

from despina.embedding.runner import TokenizedInput
from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.embedding import EncoderFormat, PairFormat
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
        self._tokenizer = Tokenizer.load(folder, form.model_type)
        self._opening, self._closing = _special_tokens(self._tokenizer)

    def read(self, given: str | Sequence[int], shaping: Shaping, name: str) -> TokenizedInput:
        if self._form.turn and shaping.add_special_tokens and isinstance(given, str):
            return self._read_prompted(self._form.turn, [given], shaping, name)
        opening, closing = (
            (self._opening, self._closing) if shaping.add_special_tokens else ([], [])
        )
        if isinstance(given, str):
            given = self._form.prefix + given
        else:
            given = _unwrapped(self._checked(given, name), opening, closing)
        [body] = self._fit([given], len(opening) + len(closing), shaping, name)
        return _whole([*opening, *body, *closing], name)

    def read_pair(self, query: str, document: str, shaping: Shaping, name: str) -> TokenizedInput:
        if (pair := self._form.pair) is None:
            raise invalid(f"This is {self._form.task.noun}, which takes no pairs of texts.")
        if not shaping.add_special_tokens:
            pair = PairFormat(opening=[], closing=[], second_type=pair.second_type)
        if pair.prompt:
            return self._read_prompted(pair, [query, document], shaping, name)
        num_special = len(pair.opening) + len(pair.middle) + len(pair.closing)
        first, second = self._fit([self._form.prefix + query, document], num_special, shaping, name)
        first, second = [*pair.opening, *first, *pair.middle], [*second, *pair.closing]
        return _whole(first + second, name, [0] * len(first) + [pair.second_type] * len(second))

    def cut(self, text: str, num_tokens: int, name: str) -> str:
        """The text of the first so many tokens."""
        if num_tokens >= self._form.context_length:
            return text
        token_ids, _ = self._encode(text, num_tokens, False, False, name)
        if len(token_ids) <= num_tokens:
            return text
        return self._tokenizer.decode(token_ids[:num_tokens], skip_special_tokens=False)

    def _read_prompted(
        self, frame: PairFormat, texts: list[str], shaping: Shaping, name: str
    ) -> TokenizedInput:
        lead, between = frame.prompt or ("", "")
        num_special = len(frame.opening) + len(frame.closing)
        [body] = self._fit([lead + between.join(texts)], num_special, shaping, name, as_text=True)
        return TokenizedInput([*frame.opening, *body, *frame.closing])

    def _fit(
        self,
        parts: Sequence[str | list[int]],
        num_special: int,
        shaping: Shaping,
        name: str,
        as_text: bool = False,
    ) -> list[list[int]]:
        """The tokens of one part or two, cut if that was asked for."""
        limit = self._limit(shaping.truncate_prompt_tokens)
        if (room := limit - num_special) < len(parts):
            raise invalid(
                f"A length of {limit} leaves no room beside the model's special tokens. Raise it.",
                "truncate_prompt_tokens",
            )
        keeps_end = shaping.truncation_side == "left"
        read = [
            self._encode(part, room, keeps_end, as_text, name)
            if isinstance(part, str)
            else (part, True)
            for part in parts
        ]
        lengths = [len(ids) for ids, _ in read]
        if sum(lengths) <= room:
            return [ids for ids, _ in read]
        if shaping.truncate_prompt_tokens is None:
            is_whole = all(is_whole for _, is_whole in read)
            raise _too_long(name, num_special + sum(lengths) if is_whole else None, limit)
        shares = zip(read, _share(room, lengths), strict=True)
        return [ids[len(ids) - size :] if keeps_end else ids[:size] for (ids, _), size in shares]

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

    def _encode(
        self, text: str, room: int, keeps_end: bool, as_text: bool, name: str
    ) -> tuple[list[int], bool]:
        """Reads no more of a long text than it takes to overflow `room`. Says if that is all."""
        if len(text) > MAX_EMBEDDED_CHARS:
            raise invalid(f"{name} has over {MAX_EMBEDDED_CHARS:,} characters. Split it.", "input")
        text = text.lower() if self._form.lowercases else text
        enough = room + _UNSETTLED_TOKENS
        size = enough * _USUAL_MOST_CHARS_PER_TOKEN
        while True:
            piece = text[-size:] if keeps_end else text[:size]
            token_ids = self._tokenizer.encode(piece, add_special_tokens=False, as_text=as_text)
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


def _share(room: int, lengths: list[int]) -> list[int]:
    """As in Transformers, the longer text of a pair is cut first, and keeps any odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _whole(token_ids: list[int], name: str, types: Sequence[int] = ()) -> TokenizedInput:
    if not token_ids:
        raise invalid(f"{name} has no tokens. Leave it out.", "input")
    return TokenizedInput(token_ids, types)


def _too_long(name: str, count: int | None, limit: int) -> RequestError:
    size = f"{count:,}" if count else f"more than {limit:,}"
    return RequestError(
        ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        f"{name} has {size} tokens but this model's maximum context length is {limit:,} tokens. "
        "Shorten it, or set truncate_prompt_tokens to -1.",
        "input",
    )
