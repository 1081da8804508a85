"""Matrices that a file stores for rotated inputs, as PrismML's Bonsai models do."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from despina.errors import quoted
from despina.kernels.schema import HADAMARD_SIZE
from despina.models.quantization.blocks import Blocks, Rotation, Rows
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import Json, Unreadable
from despina.models.readers.tensors import Computed, Tensor

_PREFIX = "prism.hadamard."
_KNOWN = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}


def with_rotations(file: GgufFile) -> dict[str, Tensor]:
    """The file's tensors. Each that is rotated stands for the weights as they were before."""
    tensors, keys = dict[str, Tensor](file.tensors), file.keys
    if not any(key.startswith(_PREFIX) for key in keys):
        return tensors
    for key, known in _KNOWN.items():
        if (value := keys[_PREFIX + key]) not in known:
            raise Unreadable(f"has the unknown {_PREFIX}{key} {quoted(str(value))}")
    size, signs_of_width = keys[f"{_PREFIX}block_size"], _read_signs(keys)
    if size < HADAMARD_SIZE or size.bit_count() != 1:
        raise Unreadable(f"rotates runs of {size}, not of a power of two from {HADAMARD_SIZE} up")
    # An embedding is turned back after it is looked up, which comes to the same.
    for name in {*keys[f"{_PREFIX}weight_names"], *keys.get(f"{_PREFIX}inverse_weight_names", [])}:
        width = tensors[name].shape[-1]
        signs = signs_of_width.get(width, []) if signs_of_width else [1] * width
        if width % size or len(signs) != width or not set(signs) <= {-1, 1}:
            raise Unreadable(f"has no rotation that fits {quoted(name)}")
        tensors[name] = _rotated(tensors[name], Rotation(size, np.array(signs, np.int8).tobytes()))
    return tensors


def keeps_head_order(file: GgufFile, name: str) -> bool:
    """Whether a rotated matrix takes its value heads as the checkpoint does, unlike llama.cpp."""
    is_grouped = name.endswith(".ssm_out.weight") and file.keys.get(f"{_PREFIX}gdn_v_grouped")
    return bool(is_grouped) and name in file.keys[f"{_PREFIX}weight_names"]


def _read_signs(keys: Json) -> dict[int, list[int]]:
    if keys[f"{_PREFIX}sign_mode"] == "identity":
        return {}
    widths, values = keys[f"{_PREFIX}sign_widths"], keys[f"{_PREFIX}sign_values"]
    if not values or sum(widths) != len(values):
        raise ValueError(f"{_PREFIX}sign_values do not fit their widths")
    ends = zip(widths, accumulate(widths), strict=True)
    return {width: values[end - width : end] for width, end in ends}


def _rotated(tensor: Tensor, rotation: Rotation) -> Tensor:
    form = tensor.form and replace(tensor.form, rotation=rotation)

    def chunks(rows: int) -> Iterator[Rows]:
        for chunk in tensor.chunks(rows):
            if isinstance(chunk, Blocks):
                yield replace(chunk, form=replace(chunk.form, rotation=rotation))
            else:
                yield rotation.undo(chunk)

    return Computed(tensor.path, tensor.shape, form, chunks)
