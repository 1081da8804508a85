"""Finds the compiled operator library, and the build of its kernels that this CPU should run."""

import ctypes
import functools
import os

from despina.errors import SetupError, quoted
from despina.kernels.compiler import LIBRARY

#: In the order of the C enum, which numbers an `isa`. Of two that a CPU runs, the later is faster.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx_vnni", "vnni", "sdot", "smmla")
#: Those that add products of bytes to 32-bit sums in one instruction.
BYTE_DOT_SETS = ("avx_vnni", "vnni", "sdot", "smmla")


@functools.cache
def load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise SetupError(
            f"Despina's operator library cannot be loaded: {error}. Install Despina again, or in "
            "a checkout run `python -m despina.kernels.compiler`."
        ) from error


def name_instruction_sets(bits: int) -> tuple[str, ...]:
    return tuple(name for isa, name in enumerate(INSTRUCTION_SETS) if bits >> isa & 1)


def supported_instruction_sets() -> tuple[str, ...]:
    return name_instruction_sets(load().despina_supported_isas())


def chosen_isa() -> int:
    """The fastest build, unless DESPINA_ISA names another."""
    supported = supported_instruction_sets()
    name = os.environ.get("DESPINA_ISA") or supported[-1]
    if name not in supported:
        raise SetupError(
            f"DESPINA_ISA is {quoted(name)}, but this CPU runs only {', '.join(supported)}. "
            "Choose one of those, or unset it."
        )
    return INSTRUCTION_SETS.index(name)
