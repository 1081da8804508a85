"""What a model will need of the disk and the memory, told from its files' sizes and names."""

import logging
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.convert.identify import Identity
from despina.errors import SetupError, in_units
from despina.machine import PROGRAMS_BYTES, memory_limit
from despina.models.readers.safetensors import shard_names
from despina.sources.files import files_under
from despina.sources.gguf import GgufSource
from despina.sources.remote import RemoteFile, size_of
from despina.sources.source import Source

_log = logging.getLogger(__name__)

#: For each weight, with its share of the scales and of the vocabulary, which keeps 8 bits.
_BITS_IN_MEMORY = {"none": 32, "int8": 8.1, "int4": 4.5}
_BITS_ON_DISK = {"none": 32, "int8": 8.5, "int4": 4.9}
#: What a weight gains if it is kept as it came, since its scales get wider.
_EXTRA_BITS_IN_MEMORY, _EXTRA_BITS_ON_DISK = 0.5, 1.5
#: Weights that come in up to so many bits are kept as they are.
_MOST_KEPT_BITS = {"none": 0, "int8": 8.5, "int4": 5.5}
_GGUF_BITS = re.compile(r"(?:\b|_)(?:B?F|FP|I?Q|MXFP)(\d\d?)(?:\b|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Weights:
    files: list[Path | RemoteFile]
    #: Of each weight in the files. A doubtful guess errs towards fitting.
    bits: float

    def in_memory(self, quantization: str) -> int:
        return self._size(quantization, _BITS_IN_MEMORY, _EXTRA_BITS_IN_MEMORY)

    def on_disk(self, quantization: str) -> int:
        return self._size(quantization, _BITS_ON_DISK, _EXTRA_BITS_ON_DISK)

    def _size(self, quantization: str, bits: dict[str, float], extra_bits: float) -> int:
        is_kept = self.bits <= _MOST_KEPT_BITS[quantization]
        held = self.bits + extra_bits if is_kept else bits[quantization]
        return int(sum(map(size_of, self.files)) / self.bits * held)


def check_room(
    source: Source, identity: Identity, quantization: str, repository: Path, must_fit: bool
) -> None:
    """Refuses what the disks cannot hold. Too little memory is refused only if it `must_fit`."""
    name, weights = source.name, _weights(source, identity)
    if quantization == "auto":
        quantization = "none" if isinstance(identity.weights, str) else "int8"
    if problem := _memory_problem(weights, quantization):
        if must_fit:
            raise SetupError(
                f"{name} {problem} despina pull converts it all the same, for another "
                "machine or for reading the weights from disk at each step."
            )
        _log.warning("%s %s", name, problem)
    downloads = {file.path: file.size for file in weights.files if isinstance(file, RemoteFile)}
    missing = sum(downloads.values())
    resumed = sum(path.stat().st_size for path in files_under(repository))
    if problem := _disk_problem(weights, quantization, downloads, repository, resumed):
        raise SetupError(f"{name} {problem}")
    if missing:
        _log.info(
            "Downloading %s. Converted, its weights will take about %s of disk and %s of memory.",
            *map(
                in_units, (missing, weights.on_disk(quantization), weights.in_memory(quantization))
            ),
        )


def _memory_problem(weights: Weights, quantization: str) -> str | None:
    room = memory_limit() - PROGRAMS_BYTES
    if weights.in_memory(quantization) <= room:
        return None
    problem = (
        f"needs about {in_units(weights.in_memory(quantization) + PROGRAMS_BYTES)} of memory "
        f"before any KV cache, and the limit here is {in_units(memory_limit())}."
    )
    for smaller in _BITS_IN_MEMORY:
        if (size := weights.in_memory(smaller) + PROGRAMS_BYTES) <= memory_limit():
            return f"{problem} It fits with --quantization {smaller}, in {in_units(size)}."
    most = max(0, room) * 8 / _BITS_IN_MEMORY["int4"] / 1e9
    return f"{problem} A model of up to {most:.1f} billion weights would fit, at 4 bits."


def _disk_problem(
    weights: Weights, quantization: str, downloads: dict[Path, int], repository: Path, resumed: int
) -> str | None:
    def shortage(quantization: str) -> str | None:
        return _shortage(downloads | {repository: weights.on_disk(quantization) - resumed})

    if not (problem := shortage(quantization)):
        return None
    cure = "Free some space, or choose other disks with DESPINA_CACHE_DIR and --download-dir."
    fitting = next((smaller for smaller in _BITS_ON_DISK if not shortage(smaller)), None)
    return f"{problem} {cure}" + (f" It fits with --quantization {fitting}." if fitting else "")


def _shortage(needs: dict[Path, int]) -> str | None:
    """The folders may not exist yet, and may be on one disk."""
    totals: Counter[int] = Counter()
    for folder, size in needs.items():
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        totals[disk] += size
        if totals[disk] > free:
            return (
                f"needs about {in_units(totals[disk])} on the disk that holds {existing}, which "
                f"has {in_units(free)} free."
            )
    return None


def _weights(source: Source, identity: Identity) -> Weights:
    if isinstance(graph := identity.weights, str):
        return Weights([source.peek(name) for name in source.files if name.startswith(graph)], 32)
    if isinstance(source, GgufSource):
        bits = int([16, *_GGUF_BITS.findall(Path(source.files[0]).name)][-1])
        return Weights([*map(source.peek, source.files)], bits if bits >= 16 else bits + 0.5)
    return Weights([*map(source.peek, shard_names(source))], _checkpoint_bits(identity.config))


def _checkpoint_bits(config: dict[str, Any]) -> float:
    if scheme := config.get("quantization_config"):
        return 4.25 if re.search(r"bits': 4\b|fp4", str(scheme)) else 8
    text = config.get("text_config")
    keys = {**text, **config} if isinstance(text, dict) else config
    return 16 if str(keys.get("dtype") or keys.get("torch_dtype")).endswith("16") else 32
