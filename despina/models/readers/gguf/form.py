"""How llama.cpp's converter changes a family's checkpoint, read backwards."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from despina.models.readers.tensors import Order, Tensor, picked_rows, reshaped

Json = dict[str, Any]


class Unreadable(Exception):
    """The file is whole. `problem` continues a sentence that begins with its name."""

    def __init__(self, problem: str, cure: str | None = None) -> None:
        cure = cure or "Give another GGUF file of the model, or its safetensors checkpoint."
        super().__init__(f"{problem}. {cure}")


class Header(NamedTuple):
    keys: Json
    #: What has been made of them so far.
    config: Json
    shapes: dict[str, tuple[int, ...]]


class Layer(dict[str, Tensor]):
    """The tensors of one layer, or those outside the layers, by their GGUF names."""

    config: Json

    def pick(self, name: str, order: Order) -> None:
        self[name] = picked_rows([self[name]], order)

    def split(self, module: str, widths: dict[str, int], suffix: str = ".weight") -> None:
        fused = self.pop(module + suffix)
        rows = np.split(np.arange(fused.shape[0]), list(accumulate(widths.values()))[:-1])
        for name, own in zip(widths, rows, strict=True):
            self[name + suffix] = picked_rows([fused], own)

    def join(self, modules: list[str], fused: str) -> None:
        if all(f"{module}.weight" in self for module in modules):
            self[f"{fused}.weight"] = picked_rows([self.pop(f"{each}.weight") for each in modules])


@dataclass(frozen=True)
class GgufForm:
    """Where a family's files differ from the usual keys in config.py and names in weights.py."""

    #: Each `general.architecture` that it has.
    architectures: tuple[str, ...]
    #: A key that tells its files from another family's of the same architecture.
    when: str | None = None
    #: GGUF keys that some of its files leave out, and a step that corrects those they get wrong.
    defaults: Json = field(default_factory=dict)
    mend: Callable[[Json], None] = lambda _: None
    #: Each config key, with the GGUF key that has its value.
    keys: dict[str, str] = field(default_factory=dict)
    #: Config keys that the file leaves unsaid.
    config: Json = field(default_factory=dict)
    #: Gives the config keys that must be worked out.
    derive: Callable[[Header], Json] = lambda _: {}
    #: Each tensor's name in the checkpoint.
    names: dict[str, str] = field(default_factory=dict)
    #: Other names for parts of the usual ones, such as `layers` or `mlp`.
    modules: dict[str, str] = field(default_factory=dict)
    #: Steps that put a layer's tensors back as the checkpoint has them.
    undo: tuple[Callable[[Layer], None], ...] = ()
    #: Whether the checkpoint too has one matrix for queries, keys and values.
    keeps_qkv_fused: bool = False
    #: Unless the file says otherwise, one layer in so many has no window.
    window_period: int | None = None
    #: Whether layers with a window have an unscaled rope of their own.
    windows_rotate_apart: bool = False
    #: Its `rope_theta`, unless the file says otherwise. None is the other layers'.
    window_theta: float | None = None

    def like(self, *architectures: str, **changes: Any) -> Self:
        """Tables add to this form's, and whatever else is given takes the place of its own."""
        tables = {k: getattr(self, k) | v for k, v in changes.items() if isinstance(v, dict)}
        return replace(self, architectures=architectures, **changes | tables)


def rope_pairs(layer: Layer) -> None:
    """llama.cpp rotates a head's neighbouring values, and Transformers its two halves."""
    for module, key in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
        for name in layer.keys() & {f"{module}.weight", f"{module}.bias"}:
            rows = np.arange(layer[name].shape[0]).reshape(layer.config[key], -1, 2)
            layer.pick(name, rows.swapaxes(1, 2).ravel())


def norm_offsets(layer: Layer) -> None:
    """The one that some families add to a norm's weight has been added already."""
    for name, tensor in layer.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = reshaped(tensor, tensor.shape, lambda weight: weight - 1)


def swapped_axes(outer: int, inner: int, length: int) -> Order:
    """Reads `length` rows, laid out as [outer, inner, rest], as [inner, outer, rest]."""
    return np.arange(length).reshape(outer, inner, -1).swapaxes(0, 1).ravel()
