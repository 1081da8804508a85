"""Compiles grammars with llguidance, and holds a choice's tokens to one."""

import json
import re
import textwrap
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from despina.errors import RequestError, invalid, quoted
from despina.protocol.options import StructuredOutputs
from despina.text.grammar import Part, answer_part, arguments_part, reply_grammar
from despina.text.thinking import Thinking
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import ToolUse
from despina.text.trial import compiles_safely

MAX_CACHED_GRAMMARS = 32
MAX_GRAMMAR_BYTES = 2**20

_MAX_REASON_CHARS = 500
_EXCERPT = re.compile(r"^ *(\d+ \|.*|\^+)$|<(non-verbose/|backtrace)>(?s:.*)", re.MULTILINE)
_PLAINER_REASONS = {
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "the branches of a oneOf may overlap, so use anyOf",
}
# The parser keeps about four items for each optional property that may come next.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=1_000_000, verbose_errors=False)

# For each byte of a mask, the caps on its eight tokens' logits. Capping does not branch, and is
# several times faster than assigning through a mask.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CAPS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


class Constraint:
    """Follows one choice through a grammar."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._num_seen = 0

    def fork(self) -> "Constraint":
        twin = Constraint(self._matcher.deep_copy(), self._eos_token_ids)
        twin._num_seen = self._num_seen
        return twin

    def start_after(self, token_ids: list[int]) -> bool:
        """Takes the start of the reply that the caller wrote. False if it breaks the grammar."""
        return self._matcher.try_consume_tokens(token_ids) == len(token_ids)

    def __call__(self, logits: NDArray[np.float32], output_ids: Sequence[int]) -> None:
        """Sets to minus infinity the logit of each token that cannot follow `output_ids`."""
        for token_id in output_ids[self._num_seen :]:
            # Under `ignore_eos` a reply goes on past its end-of-text tokens.
            if token_id not in self._eos_token_ids:
                self._matcher.consume_token(token_id)
        self._num_seen = len(output_ids)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise invalid(
                f"The grammar could not go on: {_reason(self._matcher.get_error())}. Simplify it.",
                "structured_outputs",
            )
        np.minimum(logits, _CAPS.take(mask, axis=0).ravel()[: len(logits)], out=logits)


class _Vocabulary:
    """A tokenizer as llguidance's `TokenizerWrapper` reads it.

    Grammars match text and never special tokens, so the markers of tool calls and think blocks
    are passed off as ordinary tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int], markers: Collection[str]):
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [tokenizer.token_bytes(token_id) for token_id in range(tokenizer.vocab_size)]
        specials = {i for i, text in tokenizer.special_tokens.items() if text not in markers}
        self._unusable = specials.union(eos_token_ids)
        self.special_token_ids = sorted(self._unusable)
        self._byte_ids = {token[0]: i for i, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a grammar leaves no choice about. They must spell it exactly."""
        token_ids = self._tokenizer.encode_inner(text.decode(errors="replace"))
        spelled = b"".join(self.tokens[token_id] for token_id in token_ids)
        if spelled == text and self._unusable.isdisjoint(token_ids):
            return token_ids
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


class GrammarCompiler:
    """Safe to share between threads."""

    def __init__(
        self, tokenizer: Tokenizer, eos_token_ids: Sequence[int], markers: Collection[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = [i for i in eos_token_ids if i < tokenizer.vocab_size]
        self._markers = markers
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._matcher = lru_cache(MAX_CACHED_GRAMMARS)(self._build_matcher)

    def warm_up(self) -> None:
        if self._eos_token_ids:
            self._load_vocabulary()

    def compile(
        self, answer: StructuredOutputs | None, tools: ToolUse | None, thinking: Thinking | None
    ) -> Constraint | None:
        """A constraint at the start of a reply, to be forked for each choice."""
        if answer is None and tools is None:
            return None
        param = "tools" if answer is None else "structured_outputs"
        if not self._eos_token_ids:
            raise invalid(f"{param} needs an end-of-text token, and this model has none.", param)
        try:
            return self._compile(answer, tools, thinking, param)
        except RequestError:
            if tools is None or all(each.strict for each in tools.functions):
                raise
        # The fault may be that of the tools which are only offered, such as their size.
        functions = [
            each if each.strict else each.model_copy(update={"parameters": {"type": "object"}})
            for each in tools.functions
        ]
        return self._compile(answer, replace(tools, functions=functions), thinking, param)

    def _compile(
        self,
        answer: StructuredOutputs | None,
        tools: ToolUse | None,
        thinking: Thinking | None,
        param: str,
    ) -> Constraint:
        # Converting GBNF is slow, so its size is checked beforehand too.
        if answer and answer.grammar:
            _check_size(answer.grammar, param)
        try:
            grammar = _serialize(reply_grammar(answer, tools, thinking, self._as_rule))
        except UnicodeEncodeError:
            raise invalid(f"{param} holds half of a surrogate pair.", param) from None
        _check_size(grammar, param)
        matcher = self._matcher(grammar)
        if matcher is None:
            raise _unenforceable("The grammar", "it is too deep or too complex to compile", param)
        if matcher.is_error():
            raise _blame(answer, tools) or _unenforceable("The grammar", matcher.get_error(), param)
        return Constraint(matcher, self._eos_token_ids)

    def _build_matcher(self, grammar: bytes) -> LLMatcher | None:
        if not compiles_safely(grammar):
            return None
        matcher = LLMatcher(self._load_vocabulary(), grammar.decode(), log_level=0, limits=_LIMITS)
        # The first mask is the dearest, and shows up a grammar that nothing can satisfy.
        matcher.compute_bitmask()
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                words = _Vocabulary(self._tokenizer, self._eos_token_ids, self._markers)
                self._vocabulary = LLTokenizer(
                    TokenizerWrapper(words), eos_token=self._eos_token_ids
                )
            return self._vocabulary

    def _as_rule(self, marker: str) -> str | None:
        """The marker's tokens from its first special one on, if text cannot match it."""
        token_ids = self._tokenizer.encode_inner(marker)
        specials = self._tokenizer.special_tokens
        for index, token_id in enumerate(token_ids):
            if token_id in specials and specials[token_id] not in self._markers:
                return " ".join(f"<[{each}]>" for each in token_ids[index:])
        return None


def _check_size(grammar: str | bytes, param: str) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise invalid(f"{param} is over {MAX_GRAMMAR_BYTES} bytes. Make it smaller.", param)


def _serialize(parts: list[Part]) -> bytes:
    return json.dumps({"grammars": parts}, ensure_ascii=False).encode()


def _blame(answer: StructuredOutputs | None, tools: ToolUse | None) -> RequestError | None:
    """The error of the first part that does not compile on its own."""
    suspects = [("The output format", "structured_outputs", answer_part(answer))] if answer else []
    if tools:
        suspects += [
            (f"The schema of {quoted(each.name)}", "tools", arguments_part(each))
            for each in tools.functions
            if each.strict
        ]
    for subject, param, part in suspects:
        if error := LLMatcher.validate_grammar(_serialize([part]).decode(), limits=_LIMITS):
            return _unenforceable(subject, error, param)
    return None


def _unenforceable(subject: str, error: str, param: str) -> RequestError:
    return invalid(f"{subject} cannot be enforced: {_reason(error)}.", param)


def _reason(error: str) -> str:
    """llguidance's message on one line, without its excerpt of the grammar."""
    for start, reason in _PLAINER_REASONS.items():
        if error.startswith(start):
            return reason
    reason = " ".join(_EXCERPT.sub("", error).split()).rstrip(".")
    return textwrap.shorten(reason, _MAX_REASON_CHARS, placeholder="...")
