"""Answers Triton's health check for a model's process while that is paused.

While it hands a request over, Triton clears a flag in the model's shared memory, and a thread of
the model must set it again within a second. Otherwise Triton frees the request, which the model
still reads when it wakes: that crashes Triton, whether or not the model is decoupled. So a small
process sets the flag too, for as long as the model's process exists. A model that is stuck is
noticed by our own heartbeats and deadlines.

This file is also that process's program, so it imports only the standard library.
"""

import atexit
import mmap
import select
import signal
import struct
import subprocess
import sys
from pathlib import Path

_BEAT_SECONDS = 0.2
#: `AllocatedShmOwnership` and the start of `IPCControlShm`, in the Python backend's source:
#: a count of owners, and then `stub_health`, `parent_health`, `uses_env` and `decoupled`.
_CONTROL = struct.Struct("=I12x4B")
_HEALTH_OFFSET = 16
#: Triton alone: the model lets go of it once it has the address.
_NUM_OWNERS = 1


def start_stand_in() -> None:
    """For `initialize`. It does nothing in a Triton that keeps the flag in some other way."""
    if not (flag := _find_flag()):
        return
    # Prompts pass through this file, and a Triton that we did not start lets anyone read it.
    flag[0].chmod(0o600)
    command = [sys.executable, "-I", "-S", __file__, *map(str, flag)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE)
    atexit.register(process.communicate)


def _find_flag() -> tuple[Path, int] | None:
    """Its file and offset, from the arguments with which Triton has started this process."""
    arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")
    try:
        region, start = Path("/dev/shm", arguments[2].decode()), int(arguments[7])
        with region.open("rb") as file:
            file.seek(start)
            num_owners, *flags = _CONTROL.unpack(file.read(_CONTROL.size))
    except (IndexError, ValueError, OSError, struct.error):
        return None
    return (
        (region, start + _HEALTH_OFFSET) if num_owners == _NUM_OWNERS and max(flags) <= 1 else None
    )


def _keep_flag_set(region: Path, offset: int) -> None:
    """Until the model's process closes the standard input, as it also does by dying."""
    with region.open("r+b") as file, mmap.mmap(file.fileno(), offset + 1) as memory:
        while not select.select([sys.stdin], [], [], _BEAT_SECONDS)[0]:
            memory[offset] = 1


if __name__ == "__main__":
    # Ctrl-C reaches all of a Triton that was started by hand, and its models outlive that.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _keep_flag_set(Path(sys.argv[1]), int(sys.argv[2]))
