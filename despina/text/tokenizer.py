"""A model's `tokenizer.json`, set up as Transformers sets it up."""

import copy
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import tokenizers
from pydantic_core import to_json

from despina.errors import SetupError, invalid
from despina.text.files import read_config
from despina.text.tokenizer_config import (
    MATCHING_FLAGS,
    apply_config,
    named_tokens,
    read_tokenizer_config,
)

_MAX_CACHED_TOKENS = 4096
_TAG = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible byte as itself, and the others as U+0100 onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE_BYTES)))
}


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, spec: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        self._spec = spec
        self._compiled = spec.compile()
        self._added = self._compiled.added_tokens
        self._bytes = lru_cache(_MAX_CACHED_TOKENS)(self._find_bytes)
        decoder = spec.decoder.__getstate__() if spec.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder
        self._has_byte_fallback = b'"ByteFallback"' in decoder
        self._splits_special_tokens = bool(config.get("split_special_tokens"))

        self.named_tokens = named_tokens(config)
        self.special_tokens = {
            token_id: token.content for token_id, token in self._added.items() if token.special
        }
        self._special_pattern = any_of(self.special_tokens.values())
        #: See `find_tags`.
        self.tags: dict[int, str] = {}
        #: The special tokens and the tags, and what finds them in a text.
        self.markup, self.markup_pattern = self.special_tokens, self._special_pattern
        # Added tokens may leave a gap in the ids.
        self.vocab_size = max(self._compiled.get_vocab_size(), max(self._added, default=0) + 1)
        names = map(self._compiled.id_to_token, range(self.vocab_size))
        self.longest_token_chars = max(len(name) for name in names if name)

    @classmethod
    def load(cls, folder: Path, model_type: str = "") -> Self:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise SetupError(f"{folder} has no tokenizer.json. Copy the model's own into it.")
        spec, config = read_config(path), read_tokenizer_config(folder)
        # The library's worker pool would compete with the model's threads.
        tokenizers.set_max_threads(1)
        try:
            apply_config(spec, config, model_type)
            spec |= {"truncation": None, "padding": None}
            return cls(tokenizers.Tokenizer.from_str(to_json(spec).decode()), config)
        except (KeyError, TypeError, ValueError) as error:
            raise SetupError(f"Cannot load {path}: {error}. Download it again.") from None

    def find_tags(self, markup: str) -> None:
        """Notes the tokens that give a prompt its structure, but are not flagged as special."""
        self.tags = {
            token_id: token.content
            for token_id, token in self._added.items()
            if not token.special and _TAG.fullmatch(token.content) and token.content in markup
        }
        self.markup = self.special_tokens | self.tags
        self.markup_pattern = any_of(self.markup.values())

    def encode(
        self, text: str, add_special_tokens: bool = True, as_text: bool = False
    ) -> list[int]:
        """The spelling of a special token gives that token, unless it is wanted `as_text`."""
        return self._compiled.encode(
            _checked(text),
            add_special_tokens=add_special_tokens,
            encode_special_tokens=as_text or self._splits_special_tokens,
        ).ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids, special tokens included, and the type of each."""
        encoding = self._compiled.encode((_checked(first), _checked(second)))
        return encoding.ids, encoding.type_ids

    def encode_inner(self, text: str, as_text: bool = False) -> list[int]:
        """Encodes text from the middle of a reply, where SentencePiece adds no space before it."""
        token_ids = self.encode(text, False, as_text)
        if b"".join(map(self.token_bytes, token_ids)) == text.encode():
            return token_ids
        anchor = self.encode("\n", add_special_tokens=False)
        anchored = self.encode(f"\n{text}", False, as_text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else token_ids

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Encodes texts with a special token or a tag between each two. Text stays text.

        The parts are encoded in one piece, with an alias for each special token, because a
        tokenizer treats the start of its input and the spaces beside a special token differently.
        """
        aliased, aliases, originals = self._aliased
        text = "".join(aliases[part] if index % 2 else part for index, part in enumerate(parts))
        found = aliased.encode(_checked(text), add_special_tokens=False, encode_special_tokens=True)
        unknown_id = self._compiled.token_to_id(self.named_tokens.get("unk_token", ""))
        token_ids, markup = [], self.markup
        for token_id in found.ids:
            if token_id in markup and token_id != unknown_id:
                # A vocabulary may also hold a special token as an ordinary word.
                token_ids += self._spell(markup[token_id])
            else:
                token_ids.append(originals.get(token_id, token_id))
        return token_ids

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        """Of those that are in the vocabulary."""
        return [each for each in map(self._compiled.token_to_id, tokens) if each is not None]

    def split_at_special_tokens(self, text: str) -> list[str]:
        """Text at the even indices, and the special tokens between them at the odd ones."""
        return self._special_pattern.split(text)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._compiled.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        return self._bytes(token_id)

    def _find_bytes(self, token_id: int) -> bytes:
        name = self._compiled.id_to_token(token_id)
        if name is None:
            return b""
        if self._has_byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if token_id in self.special_tokens or (self._is_byte_level and token_id in self._added):
            return name.encode()
        if self._is_byte_level:
            try:
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
            except KeyError:
                return name.encode()
        # Decoders drop a text's first space, so see what a second copy of the token adds.
        once, twice = (self.decode([token_id] * count) for count in (1, 2))
        return twice[len(once) :].encode()

    def _spell(self, text: str) -> list[int]:
        letters = map(self._compiled.token_to_id, text)
        return [each for each in letters if each is not None and each not in self.special_tokens]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.CompiledTokenizer, dict[str, str], dict[int, int]]:
        """A twin that knows an unguessable alias for each special token and tag, and its maps."""
        secret, markup = secrets.token_hex(16), self.markup
        aliases = {token_id: f"<{secret}{token_id}>" for token_id in markup}
        spec = copy.copy(self._spec)
        spec.add_tokens([tokenizers.AddedToken(tag, special=True) for tag in self.tags.values()])
        spec.add_tokens(
            [_alias_token(alias, self._added[token_id]) for token_id, alias in aliases.items()]
        )
        twin = spec.compile()
        twin_ids = {token.content: token_id for token_id, token in twin.added_tokens.items()}
        return (
            twin,
            {markup[token_id]: alias for token_id, alias in aliases.items()},
            {twin_ids[alias]: token_id for token_id, alias in aliases.items()},
        )


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Finds and captures any of the words, the longest first."""
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _alias_token(alias: str, original: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {flag: getattr(original, flag) for flag in MATCHING_FLAGS}
    return tokenizers.AddedToken(alias, special=False, **flags)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise invalid("The prompt holds half of a surrogate pair. Send valid Unicode.") from None
    return text
