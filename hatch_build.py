"""Compiles the package's C whenever a wheel is built, editable or not."""

import platform
import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ROOT = Path(__file__).parent
_compiler = runpy.run_path(str(_ROOT / "despina/kernels/compiler.py"))


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if _compiler["system_compiler"]() else ["ziglang>=0.17"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        _compiler["build_all"]()
        build_data["artifacts"] += [
            f"/{each.relative_to(_ROOT)}" for each in _compiler["LIBRARIES"]
        ]
        build_data["pure_python"] = False
        # The library uses no Python API, so one wheel serves every Python version.
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
