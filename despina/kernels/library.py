"""Finds the compiled operator library, and the build of its kernels that this CPU should run."""

import ctypes
import functools
import logging
import os

from despina.errors import SetupError, quoted
from despina.kernels.compiler import LIBRARY

log = logging.getLogger(__name__)

#: In the order of the C enum, which numbers an `isa`. Of two that a CPU runs, the later is faster.
INSTRUCTION_SETS = (
    *("portable", "avx2", "avx512", "avx_vnni", "vnni", "vnni_amd", "amx_avx2", "amx"),
    *("sdot", "smmla"),
)
#: Each of these hands large products to AMX, and gives the bits of the build that it is made from.
WITHOUT_AMX = {"amx": "vnni", "amx_avx2": "avx2"}
#: Those that add products of bytes to 32-bit sums in one instruction.
BYTE_DOT_SETS = ("avx_vnni", "vnni", "vnni_amd", "amx", "sdot", "smmla")


@functools.cache
def load() -> ctypes.CDLL:
    try:
        kernels = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise SetupError(
            f"Despina's operator library cannot be loaded: {error}. Install Despina again, or in "
            "a checkout run `python -m despina.kernels.compiler`."
        ) from error
    if kernels.despina_cpu_has_amx():
        enable_amx(kernels)
    return kernels


def enable_amx(kernels: ctypes.CDLL) -> None:
    if refusal := kernels.despina_request_amx():
        log.warning("AMX is not used, because Linux refuses it: %s.", os.strerror(refusal))
    elif not kernels.despina_check_amx():
        log.warning("AMX is not used, because it failed a check against the vnni kernels.")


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
