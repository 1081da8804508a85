"""A model's tensors as the layers ask for them, whatever kind of file holds them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from tqdm import tqdm

from despina.errors import SetupError, quoted
from despina.kernels.schema import unwrapped_name
from despina.models.quantization.blocks import BlockFormat, Blocks, Rows, as_floats, common_format
from despina.models.readers.tensors import Tensor, transposed
from despina.protocol.step import Floats
from despina.sources.files import damaged

HEAD = "lm_head"
#: The modules of a multimodal checkpoint that are not its text model's.
TOWERS = re.compile(
    r"(model\.)?((vision|audio)_(tower|model|embedder)|visual|embed_(vision|audio)|"
    r"multi_modal_projector|connector)\."
)
#: Buffers that old checkpoints have, and a draft head, which has a graph of its own.
_UNUSED = (r"\.rotary_emb\.inv_freq$", r"^model\.mtp\.")
_CURE = "Check that the two belong together, or choose another edition of the model."


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints differ from plain ones. Each pattern is looked for in a name."""

    #: A checkpoint saved without its head leaves this off the front of every name.
    prefix: str = "model."
    #: Tensors that play no part in generating text.
    ignored: tuple[str, ...] = ()
    #: Patterns of older names, each with its replacement.
    renamed: tuple[tuple[str, str], ...] = ()
    #: Matrices that are stored as [inputs, outputs].
    transposed: tuple[str, ...] = ()
    #: Those that may be stored either way round, each with its number of inputs.
    either_way: tuple[tuple[str, int], ...] = ()

    def text_model(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The text model's tensors, named as if it had been saved alone and with its head."""
        tensors = {}
        for stored_name, tensor in stored.items():
            name = self.current(unwrapped_name(stored_name))
            if not name.startswith((self.prefix, HEAD)):
                name = self.prefix + name
            if not (TOWERS.match(stored_name) or self.ignores(name)):
                tensors[name] = self.turned(name, tensor)
        return tensors

    def current(self, name: str) -> str:
        for pattern, replacement in self.renamed:
            name = re.sub(pattern, replacement, name)
        return name

    def ignores(self, name: str) -> bool:
        return _matches((*_UNUSED, *self.ignored), name)

    def turned(self, name: str, tensor: Tensor) -> Tensor:
        misfits = (pattern for pattern, inputs in self.either_way if tensor.shape[-1:] != (inputs,))
        return transposed(tensor) if _matches((*self.transposed, *misfits), name) else tensor


def _matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _is_finite(rows: Rows) -> bool:
    if isinstance(rows, Blocks):  # Their scales are kept as float16.
        floats = (each for each in (rows.scales, rows.offsets) if each is not None)
        return all(np.abs(each).max() <= np.finfo(np.float16).max for each in floats)
    return bool(np.isfinite(rows).all())


class Weights:
    """Every read names the shape that the config implies, and moves the progress bar."""

    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        self._tensors = tensors
        self._origin = origin
        self.unused = set(tensors)

    def __enter__(self) -> Self:
        total = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        self._progress = tqdm(
            desc="Converting", total=total, unit=" weights", unit_scale=True, disable=None, delay=1
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.close()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def whole(self, name: str, shape: tuple[int, ...]) -> Floats:
        return next(self.chunks(name, shape, rows=shape[0]))

    def chunks(self, name: str, shape: tuple[int, ...], rows: int = 128) -> Iterator[Floats]:
        """The tensor's values, cut along its first axis."""
        return map(as_floats, self.rows(name, shape, rows))

    def rows(self, name: str, shape: tuple[int, ...], at_once: int) -> Iterator[Rows]:
        """As `chunks`, but what comes quantised stays so."""
        tensor = self._checked(name, shape)
        is_first_read = name in self.unused
        self.unused.discard(name)
        for chunk in tensor.chunks(at_once):
            if not _is_finite(chunk):
                raise damaged(tensor.path, f"{name} holds NaN or infinity")
            self._progress.update(math.prod(chunk.shape) * is_first_read)
            yield chunk

    def skip_all_but(self, unused: set[str]) -> None:
        """The others were read before an interruption."""
        skipped = self.unused - unused
        self._progress.update(sum(math.prod(self._tensors[name].shape) for name in skipped))
        self.unused -= skipped

    def form(self, names: Iterable[str], in_any_order: bool = False) -> BlockFormat | None:
        """The format that holds all these tensors as they come; None if only floats do.

        Columns may be `in_any_order` only where a matrix's inputs can be put in that order too.
        """
        form = common_format(self._tensors[name].form if name in self else None for name in names)
        return None if form and form.column_order and not in_any_order else form

    def check_all_used(self) -> None:
        """A weight that the graph leaves out would silently give wrong answers."""
        if self.unused:
            raise SetupError(
                f"{self._origin} has the tensor {quoted(min(self.unused))}, for which its "
                f"config has no place. {_CURE}"
            )

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {list(tensor.shape)}"
            raise SetupError(
                f"In {self._origin}, the tensor {name} {found}, but its config calls for "
                f"{list(shape)}. {_CURE}"
            )
        return tensor
