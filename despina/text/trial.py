"""Tries a large grammar in a process of its own before the decoder's process compiles it.

llguidance recurses once for each link in a chain of rules or `$ref`s, and a long chain overflows
the stack. Some long patterns take minutes.
"""

from collections.abc import Iterator

from llguidance import LLMatcher, LLTokenizer

from despina.isolation import OverLimit, ProcessLimits, isolated

#: A smaller grammar has no room for a chain or a pattern that could do harm.
SAFE_BYTES = 2048
# The stack is well under a thread's, so that what passes here is safe there.
_LIMITS = ProcessLimits(cpu_seconds=3, memory_bytes=2 * 2**30, stack_bytes=2**20)


def compiles_safely(grammar: bytes) -> bool:
    """Whether compiling comes to an end, be it with a matcher or with an error message."""
    try:
        return len(grammar) <= SAFE_BYTES or all(isolated(_LIMITS, _compile, grammar.decode()))
    except OverLimit:
        return False


def _compile(grammar: str) -> Iterator[bool]:
    LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0).compute_bitmask()
    yield True
