"""Takes the secrets that were given as flags out of the process list, which all users can read."""

import os
from contextlib import suppress
from pathlib import Path

from despina.cli.layers import Values
from despina.spellings import listed

#: An endpoint's URL may hold a password.
_SECRET_OPTIONS = ("api_key", "pipeline_secret", "otlp_traces_endpoint")
#: `arg_start` and `arg_end` of proc_pid_stat(5), counted from the field after the name.
_ARGUMENT_FIELDS = slice(45, 47)


def hide_secrets(values: Values) -> None:
    """The kernel shows the arguments from our own memory. Python has made its copy of them."""
    flags = (values[name] for name in _SECRET_OPTIONS if name in values)
    given = (each for flag in flags if flag.origin.startswith("--") for each in listed(flag.value))
    if not (secrets := set(map(os.fsencode, given))):
        return
    with suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENT_FIELDS])
        words = os.pread(memory.fileno(), end - start, start).split(b"\0")
        os.pwrite(memory.fileno(), b"\0".join(_masked(word, secrets) for word in words), start)


def _masked(word: bytes, secrets: set[bytes]) -> bytes:
    for secret in (word, word.partition(b"=")[2]):
        if secret in secrets:
            return word.removesuffix(secret).ljust(len(word), b"*")
    return word
