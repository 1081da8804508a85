"""Compiles a request's grammar with llguidance."""

import json
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.isolation import stop_unless_wanted
from despina.protocol.options import StructuredOutputs
from despina.text.grammar import (
    Part,
    answer_part,
    arguments_part,
    call_opening_grammar,
    reply_grammar,
)
from despina.text.masks import CallOpenings, CompiledGrammar, Constraint, reason_of
from despina.text.thinking import Thinking
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import ToolUse
from despina.text.trial import compiles_safely

MAX_CACHED_GRAMMARS = 32
MAX_GRAMMAR_BYTES = 2**20

# The parser keeps about four items for each optional property that may come next.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=1_000_000, verbose_errors=False)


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
        self._compiled = lru_cache(MAX_CACHED_GRAMMARS)(self._build)

    def warm_up(self) -> None:
        if self._eos_token_ids:
            self._load_vocabulary()

    def compile(
        self,
        answer: StructuredOutputs | None,
        tools: ToolUse | None,
        thinking: Thinking | None,
        cache_salt: str | None,
    ) -> Constraint | None:
        """A constraint at the start of a reply, to be forked for each choice.

        Only requests with one salt share a grammar, so a quick answer betrays no other's schema.
        """
        if answer is None and tools is None:
            return None
        param = "tools" if answer is None else "structured_outputs"
        if not self._eos_token_ids:
            raise invalid(f"{param} needs an end-of-text token, and this model has none.", param)
        try:
            return self._compile(answer, tools, thinking, param, cache_salt)
        except RequestError as error:
            is_cancelled = error.code is ErrorCode.CANCELLED
            if is_cancelled or tools is None or all(each.strict for each in tools.functions):
                raise
        # The fault may be that of the tools which are only offered, such as their size.
        functions = [
            each if each.strict else each.model_copy(update={"parameters": {"type": "object"}})
            for each in tools.functions
        ]
        return self._compile(
            answer, replace(tools, functions=functions), thinking, param, cache_salt
        )

    def _compile(
        self,
        answer: StructuredOutputs | None,
        tools: ToolUse | None,
        thinking: Thinking | None,
        param: str,
        cache_salt: str | None,
    ) -> Constraint:
        # Converting GBNF is slow, so its size is checked beforehand too.
        if answer and answer.grammar:
            _check_size(answer.grammar, param)
        try:
            grammar = _serialize(reply_grammar(answer, tools, thinking, self._as_rule))
        except UnicodeEncodeError:
            raise invalid(f"{param} holds half of a surrogate pair.", param) from None
        _check_size(grammar, param)
        compiled = self._compiled(grammar, cache_salt)
        if compiled is None:
            raise _unenforceable("The grammar", "it is too deep or too complex to compile", param)
        if error := compiled.matcher.get_error():
            raise _blame(answer, tools) or _unenforceable("The grammar", error, param)
        openings = (
            self._call_openings(tools, thinking) if tools and not tools.in_free_text else None
        )
        return Constraint(compiled, self._eos_token_ids, openings)

    def _build(self, grammar: bytes, _cache_salt: str | None) -> CompiledGrammar | None:
        if not compiles_safely(grammar):
            return None
        stop_unless_wanted()
        vocabulary = self._load_vocabulary()
        matcher = LLMatcher(vocabulary, grammar.decode(), log_level=0, limits=_LIMITS)
        return CompiledGrammar(matcher, vocabulary)

    def _call_openings(self, tools: ToolUse, thinking: Thinking | None) -> CallOpenings:
        compiled = self._compiled(_serialize(call_opening_grammar(tools)), None)
        assert compiled
        token_ids = np.flatnonzero(np.unpackbits(compiled.first_mask, bitorder="little"))
        first_ids = np.setdiff1d(token_ids, self._tokenizer.encode_inner("["))
        return CallOpenings(self._tokenizer, tools, thinking, token_ids, first_ids)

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
    return invalid(f"{subject} cannot be enforced: {reason_of(error)}.", param)
