"""What two processes must have in common before one may go on from the other's numbers."""

import hashlib
import platform
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import onnx
import onnxruntime

import despina
from despina.kernels import compiler, library, schema
from despina.runners.paged.peft import adapted_modules, adapter_files
from despina.runners.paged.pool import kv_dtype_of
from despina.runners.stored import read_graph, read_tensor
from despina.settings import DecoderSettings

#: Of each large tensor. Reading all of it would take a stage through the other stages' weights.
_NUM_SAMPLES = 8
_SAMPLE_LENGTH = 256


class Fingerprint(NamedTuple):
    #: By what a user would call each, so that a refusal can name the one that differs.
    parts: dict[str, str]
    #: A hash of each adapter's files, by its name.
    adapters: dict[str, str]

    @classmethod
    def of(
        cls, graph: Path, settings: DecoderSettings, context_length: int, head: Path | None = None
    ) -> Self:
        model = read_graph(graph)
        schema.choose_frequencies(model.graph, context_length)
        kernels = sorted(Path(compiler.__file__).with_name("src").glob("*.[ch]"))
        # ONNX Runtime's own kernels follow the CPU, whichever build of ours is chosen.
        builds = (
            library.INSTRUCTION_SETS[library.chosen_isa()],
            *library.supported_instruction_sets(),
        )
        parts = {
            "release of Despina": f"{despina.__version__} {_hash(map(Path.read_bytes, kernels))}",
            "release of ONNX Runtime": onnxruntime.__version__,
            "kind of CPU": " ".join((platform.machine(), *builds)),
            "model, quantization or --hf-overrides": _hash(_model_bytes(graph, model.graph)),
            "--kv-cache-dtype": kv_dtype_of(settings),
            "--block-size": str(settings.block_size),
            # An adapted projection is not fused, which changes the base model's last bits too.
            "set of --lora-modules": _hash(map(str.encode, adapted_modules(settings.lora_modules))),
        }
        if head:  # Its keys and values are in the same blocks.
            parts["draft head"] = _hash(_model_bytes(head, read_graph(head).graph))
        adapters = {
            name: _hash(map(Path.read_bytes, adapter_files({name: folder})))
            for name, folder in settings.lora_modules.items()
        }
        return cls(parts, adapters)

    def with_adapters(self) -> dict[str, str]:
        return self.parts | {"set of --lora-modules": ascii(sorted(self.adapters.items()))}

    def hash_for(self, adapter: str | None) -> str:
        """Of what decides the KV of this adapter, or with None of the base model."""
        return _hash([ascii((self.parts, adapter and self.adapters[adapter])).encode()])


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    return next((name for name, value in ours.items() if theirs.get(name) != value), None)


def _model_bytes(path: Path, graph: onnx.GraphProto) -> Iterator[bytes]:
    """Every node and small tensor, and so every window and frequency, and samples of the rest."""
    yield from (node.SerializeToString(deterministic=True) for node in graph.node)
    for tensor in graph.initializer:
        values = read_tensor(path, tensor)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            yield values.tobytes()
            continue
        last = max(0, len(values) - _SAMPLE_LENGTH)
        for start in np.linspace(0, last, _NUM_SAMPLES, dtype=int):
            yield values[start : start + _SAMPLE_LENGTH].tobytes()


def _hash(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
