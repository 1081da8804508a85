"""Builds the package's C. The build hook loads this file, so it needs only the stdlib.

After editing the C in a checkout, rebuild with `python -m despina.kernels.compiler`.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
LIBRARY = _PACKAGE / "kernels/libdespina_kernels.so"
LIBRARIES = {
    LIBRARY: sorted(_PACKAGE.glob("kernels/src/*.c")),
    **{source.with_suffix(".so"): [source] for source in _PACKAGE.glob("supervisor/*.c")},
}

_FLAGS = [
    *("-std=gnu11", "-O3", "-g0", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno"),
    *("-Wall", "-Wextra", "-Wno-unused-parameter"),
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
#: Each `*.simd.c` is compiled once for each of the machine's builds.
_BUILDS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "portable": [],
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx_vnni": [*_AVX2, "-mavxvnni"],
        "vnni": [*_AVX512, "-mavx512vnni"],
        "vnni_amd": [*_AVX512, "-mavx512vnni"],
    },
    "aarch64": {"portable": [], "sdot": [], "smmla": []},
}
#: Older ones do not know the instructions of every build.
_VERSION_CHECK = b"#if __GNUC__ < 11 && __clang_major__ < 12\n#error\n#endif\n"


def system_compiler() -> list[str] | None:
    """$CC, else the first C compiler on the path that is new enough."""
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    for name in filter(shutil.which, ("cc", "gcc", "clang")):
        check = subprocess.run([name, "-E", "-"], input=_VERSION_CHECK, capture_output=True)
        if check.returncode == 0:
            return [name]
    return None


def find_compiler(machine: str = platform.machine()) -> list[str]:
    """The system's, else the `ziglang` package's. Naming a target stops it tuning for this CPU."""
    zig = [sys.executable, "-P", "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.28"]
    return system_compiler() or zig


def build_all(machine: str = platform.machine()) -> None:
    if machine not in _BUILDS:
        raise SystemExit(f"Despina runs on x86_64 and aarch64, but this machine is {machine}.")
    for library, sources in LIBRARIES.items():
        build(library, sources, find_compiler(machine), machine)


def build(
    library: Path, sources: list[Path], compiler: list[str], machine: str, linkage: str = "-shared"
) -> None:
    """Replaces `library` atomically. With DESPINA_WERROR=1, warnings are errors."""
    strictness = ["-Werror"] if os.environ.get("DESPINA_WERROR") == "1" else []
    units = _translation_units(sources, machine)
    with tempfile.TemporaryDirectory(dir=library.parent, prefix=".build-") as scratch:
        objects = [f"{scratch}/{index}.o" for index in range(len(units))]
        commands = [
            [*compiler, *_FLAGS, *strictness, "-c", *unit, "-o", target]
            for unit, target in zip(units, objects, strict=True)
        ]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(subprocess.check_call, commands))
        linked = Path(scratch, library.name)
        subprocess.check_call([*compiler, linkage, *objects, "-lm", "-lpthread", "-o", linked])
        linked.replace(library)


def _translation_units(sources: list[Path], machine: str) -> list[list[str]]:
    builds = [
        [f"-DBUILD={name}", f"-DBUILD_{name}", *flags] for name, flags in _BUILDS[machine].items()
    ]
    return [
        [*flags, str(source)]
        for source in sources
        for flags in (builds if source.name.endswith(".simd.c") else [[]])
    ]


if __name__ == "__main__":
    build_all()
