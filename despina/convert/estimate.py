"""What a model will need of the disk and the memory, told before its weights are downloaded."""

import logging
import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from despina.convert.identify import Identity
from despina.errors import SetupError, in_units
from despina.kernels.panels import WeightFormat
from despina.machine import PROGRAMS_BYTES, memory_limit, process_memory_limit
from despina.models.config import Config
from despina.models.layers.moe import find_mixtures
from despina.models.readers.quantized import read_scheme
from despina.models.readers.safetensors import shard_names
from despina.models.readers.tensors import Tensor, transposed
from despina.models.readers.weights import HEAD
from despina.sources.files import files_under
from despina.sources.remote import RemoteFile, size_of
from despina.sources.source import Source

_log = logging.getLogger(__name__)

#: For each weight that we round, with its share of the scales.
_BITS_IN_MEMORY = {"none": 32, "int8": 8.1, "int4": 4.25}
_BITS_ON_DISK = {"none": 32, "int8": 8.5, "int4": 4.5}
#: Of a typical model's weights, where no header lists them.
_SHARE_OF_TABLES = 0.065
#: Weights that come in codes of up to so many bits are kept as they are.
_MOST_KEPT_BITS = {"none": 0, "int8": 8, "int4": 5}


class _Group(NamedTuple):
    """Weights that are held alike."""

    num_weights: float
    #: None for floats.
    form: WeightFormat | None = None
    #: The tables of the vocabulary are never rounded to four bits.
    is_table: bool = False
    is_experts: bool = False

    def num_bytes(self, quantization: str, our_bits: dict[str, float]) -> float:
        quantization = "int8" if self.is_table and quantization == "int4" else quantization
        if self.form and self.form.bits <= _MOST_KEPT_BITS[quantization]:
            return self.num_weights * self.form.bits_per_weight / 8
        return self.num_weights * our_bits[quantization] / 8


@dataclass(frozen=True)
class _Weights:
    files: list[Path | RemoteFile]
    groups: list[_Group]
    num_layers: int = 1

    def least_in_memory(self, quantization: str) -> int:
        """With one layer's experts at a time."""
        experts = _Weights([], [each for each in self.groups if each.is_experts])
        evictable = experts.in_memory(quantization) * (self.num_layers - 1) // self.num_layers
        return self.in_memory(quantization) - evictable

    def in_memory(self, quantization: str) -> int:
        return self._size(quantization, _BITS_IN_MEMORY)

    def on_disk(self, quantization: str) -> int:
        return self._size(quantization, _BITS_ON_DISK)

    def _size(self, quantization: str, our_bits: dict[str, float]) -> int:
        return int(sum(each.num_bytes(quantization, our_bits) for each in self.groups))


def check_room(
    source: Source, identity: Identity, quantization: str, repository: Path, must_fit: bool
) -> None:
    """Refuses what the disks cannot hold, and if it `must_fit`, what the memory cannot run."""
    name, weights = source.name, _weights(source, identity)
    if quantization == "auto":
        quantization = "none" if isinstance(identity.weights, str) else "int8"
    if problem := _memory_problem(weights, quantization):
        least = weights.least_in_memory(quantization) + PROGRAMS_BYTES
        if least <= memory_limit() and not process_memory_limit():  # That counts a whole mapping.
            problem += " As it is, its experts will be read from disk, which is much slower."
        elif must_fit:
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


def _memory_problem(weights: _Weights, quantization: str) -> str | None:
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
    most = max(0, room) / _Weights([], _typical_groups(1e9, 32)).in_memory("int4")
    return f"{problem} A model of up to {most:.1f} billion weights would fit, at 4 bits."


def _disk_problem(
    weights: _Weights, quantization: str, downloads: dict[Path, int], repository: Path, resumed: int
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


def _weights(source: Source, identity: Identity) -> _Weights:
    if isinstance(identity.weights, str):
        names = [name for name in source.files if name.startswith(identity.weights)]
        return _by_size(source, names, 32)
    checkpoint, model = identity.weights
    mixtures = list(find_mixtures(model))
    if tensors := checkpoint.listed_tensors:
        groups = [_by_form(name, tensor) for name, tensor in tensors.items()]
        return _Weights([*map(source.peek, source.files)], groups, len(mixtures) or 1)
    scheme = read_scheme(source)
    bits = scheme.bits_in_file if scheme else _float_bits(identity.config)
    in_experts = sum(each.num_weights(model.hidden_size) for each in mixtures)
    weights = _by_size(source, shard_names(source), bits, in_experts)
    return replace(weights, num_layers=len(mixtures) or 1)


def _by_size(source: Source, names: list[str], bits: float, in_experts: int = 0) -> _Weights:
    """`bits` are of a weight in the files, with its share of their scales."""
    files = [*map(source.peek, names)]
    count = sum(map(size_of, files)) * 8 / bits
    return _Weights(files, _typical_groups(count, int(bits), min(in_experts, count)))


def _typical_groups(count: float, bits: int, in_experts: float = 0) -> list[_Group]:
    form, others = WeightFormat(bits, block_size=32), count - in_experts
    tables = min(count * _SHARE_OF_TABLES, others / 2)
    return [
        _Group(others - tables, form),
        _Group(tables, form, is_table=True),
        _Group(in_experts, form, is_experts=True),
    ]


def _by_form(name: str, tensor: Tensor) -> _Group:
    count, is_table = math.prod(tensor.shape), "embed_tokens" in name or name.startswith(HEAD)
    # A family whose checkpoints are transposed turns its matrices back.
    return _Group(count, tensor.form or transposed(tensor).form, is_table, ".experts." in name)


def _float_bits(config: Config) -> int:
    text = config.get("text_config")
    keys = {**text, **config} if isinstance(text, dict) else config
    return 16 if str(keys.get("dtype") or keys.get("torch_dtype")).endswith("16") else 32
