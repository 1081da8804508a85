"""Holds a choice's tokens to a grammar. One mask can take a second, so none is made by the engine.

Each compiled grammar has a thread, on which all its choices take turns. They must take turns
anyway: llguidance's copies of a matcher share one lexer, under a lock that it awaits with the GIL.
"""

import codecs
import itertools
import os
import re
import textwrap
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from despina.errors import invalid
from despina.text.thinking import Thinking, ThoughtSplitter
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import CallSplitter, ToolUse

Bits = NDArray[np.uint8]
TokenIds = NDArray[np.intp]
Processor = Callable[[NDArray[np.float32], Sequence[int]], None]

#: A grammar that has taken this long over one token gives way to the model's own threads.
_COSTLY_SECONDS = 0.05
_COSTLY_NICENESS = 10

_MAX_REASON_CHARS = 500
_EXCERPT = re.compile(r"^ *(\d+ \|.*|\^+)$|<(non-verbose/|backtrace)>(?s:.*)", re.MULTILINE)
_PLAINER_REASONS = {
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "the branches of a oneOf may overlap, so use anyOf",
}

# For each byte of a mask, the caps on its eight tokens' logits. Capping does not branch, and is
# several times faster than assigning through a mask.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CAPS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


class CompiledGrammar:
    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        #: It stays at the start of a reply.
        self.matcher = matcher
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="masks")
        # The first mask is the dearest, and shows up a grammar that nothing can satisfy.
        self.first_mask = np.frombuffer(self.thread.submit(matcher.compute_bitmask).result(), "B")
        self._vocabulary = vocabulary
        self._detour: tuple[LLExecutor, LLMatcher] | None = None

    def advance(self, matcher: LLMatcher, token_ids: list[int]) -> Bits:
        """On its own thread. The mask that follows these tokens."""
        began_at = time.thread_time()
        for token_id in token_ids:
            if self._detour:
                executor, idler = self._detour
                executor.consume_token_par([(matcher, token_id), (idler, token_id)])
            else:
                matcher.consume_token(token_id)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if not self._detour and time.thread_time() - began_at > _COSTLY_SECONDS:
            self._give_way()
        return mask

    def _give_way(self) -> None:
        with suppress(PermissionError):  # It may be lower already.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _COSTLY_NICENESS)
        # llguidance keeps the GIL while it takes a token, unless it has two matchers to serve.
        self._detour = LLExecutor(1), LLMatcher(self._vocabulary, "", log_level=0)


@dataclass(frozen=True)
class CallOpenings:
    """For a request whose replies may call, but not write prose."""

    tokenizer: Tokenizer
    tools: ToolUse
    thinking: Thinking | None
    #: Whitespace, and the tokens that begin a call.
    token_ids: TokenIds
    #: Without those that may as well begin the answer.
    first_token_ids: TokenIds


class _CallChoices:
    """Follows a reply, to find the places where the model chooses whether to call."""

    def __init__(self, openings: CallOpenings) -> None:
        self._openings = openings
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thoughts = ThoughtSplitter(openings.thinking) if openings.thinking else None
        self._calls = CallSplitter(openings.tools, itertools.repeat(""))

    def after(self, token_ids: list[int]) -> TokenIds | None:
        """At such a place, the tokens that choose a call or leave the choice open."""
        openings, thoughts = self._openings, self._thoughts
        text = self._utf8.decode(b"".join(map(openings.tokenizer.token_bytes, token_ids)))
        self._calls.push(thoughts.push(text)[1] if thoughts else text)
        if not self._calls.is_undecided or (thoughts and thoughts.is_thinking):
            return None
        if self._calls.num_calls:
            return openings.token_ids
        return None if openings.tools.is_required else openings.first_token_ids


class _Mask(NamedTuple):
    bits: Bits
    call_ids: TokenIds | None


class Constraint:
    """Follows one choice through a grammar."""

    def __init__(
        self,
        grammar: CompiledGrammar,
        eos_token_ids: Collection[int],
        openings: CallOpenings | None = None,
        start: tuple[LLMatcher, Bits] | None = None,
    ) -> None:
        self._grammar = grammar
        self._eos_token_ids = eos_token_ids
        self._openings = openings
        self._start = matcher, bits = start or (grammar.matcher, grammar.first_mask)
        self._matcher = matcher.deep_copy()
        self._choices = _CallChoices(openings) if openings else None
        self._then: Processor | None = None
        self._num_seen = 0
        self._mask: Future[_Mask] = Future()
        self._mask.set_result(_Mask(bits, self._choices.after([]) if self._choices else None))

    def fork(self, then: Processor | None = None) -> "Constraint":
        """Another at the start of the reply. `then` narrows what the grammar allows."""
        twin = Constraint(self._grammar, self._eos_token_ids, self._openings, self._start)
        twin._then = then
        return twin

    def starting_after(self, token_ids: list[int]) -> "Constraint | None":
        """For a reply whose start the caller wrote. None if that breaks the grammar."""
        grammar, matcher = self._grammar, self._start[0].deep_copy()
        bits = self._start[1]
        for token_id in token_ids:  # One at a time, so that other choices get their turns.
            bits = grammar.thread.submit(grammar.advance, matcher, [token_id]).result()
            if matcher.is_error():
                return None
        return Constraint(grammar, self._eos_token_ids, self._openings, (matcher, bits))

    def look_ahead(self, output_ids: Sequence[int]) -> Future[_Mask]:
        """Starts on the mask that follows `output_ids`."""
        if new_ids := output_ids[self._num_seen :]:
            self._num_seen = len(output_ids)
            self._mask = self._grammar.thread.submit(self._advance, new_ids)
        return self._mask

    def __call__(self, logits: NDArray[np.float32], output_ids: Sequence[int]) -> None:
        """Sets to minus infinity the logit of each token that cannot follow `output_ids`."""
        bits, call_ids = self.look_ahead(output_ids).result()
        caps = _CAPS.take(bits, axis=0).ravel()[: len(logits)]
        if call_ids is not None:
            _keep_odds_of_calling(logits, caps, call_ids[call_ids < len(logits)])
        np.minimum(logits, caps, out=logits)
        if self._then:
            self._then(logits, output_ids)

    def _advance(self, new_ids: Sequence[int]) -> _Mask:
        # Under `ignore_eos` a reply goes on past its end-of-text tokens.
        token_ids = [each for each in new_ids if each not in self._eos_token_ids]
        bits = self._grammar.advance(self._matcher, token_ids)
        if self._matcher.is_error():
            reason = reason_of(self._matcher.get_error())
            message = f"The grammar could not go on: {reason}. Simplify it."
            raise invalid(message, "structured_outputs")
        return _Mask(bits, self._choices.after(token_ids) if self._choices else None)


def _keep_odds_of_calling(
    logits: NDArray[np.float32], caps: NDArray[np.float32], call_ids: TokenIds
) -> None:
    """A model that wants to write prose does not want to call.

    So a call must beat the best token that is not one, and not just the best that is allowed.
    """
    others = logits.copy()
    others[call_ids] = -np.inf
    if (best_allowed := np.minimum(others, caps).max()) > -np.inf:
        logits[call_ids] -= others.max() - best_allowed


def reason_of(error: str) -> str:
    """llguidance's message on one line, without its excerpt of the grammar."""
    for start, reason in _PLAINER_REASONS.items():
        if error.startswith(start):
            return reason
    reason = " ".join(_EXCERPT.sub("", error).split()).rstrip(".")
    return textwrap.shorten(reason, _MAX_REASON_CHARS, placeholder="...")
