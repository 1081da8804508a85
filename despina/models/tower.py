"""A model that turns a medium into rows for a decoder, and what its families have in common."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from despina.formats.vision import EMBEDS, PIXELS, VisionFormat
from despina.models.config import InvalidConfig, Positive
from despina.models.family import Family
from despina.models.graph import Graph, Module, Values
from despina.models.layers.patches import Patches, Rgb
from despina.models.quantization.blocks import as_floats
from despina.models.readers.tensors import Computed, Tensor
from despina.models.readers.weights import TOWERS, Naming, Weights
from despina.models.rewrites import fuse_residual_norms
from despina.models.writer import GraphWriter

_PIXELS = helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, ["height", "width", "channels"])
_BOUND = re.compile(r"\.(in|out)put_(min|max)$")


@dataclass(frozen=True)
class Tower:
    body: Module
    #: Its patterns are looked for in names that have lost any `model.` in front.
    naming: Naming
    input: ValueInfoProto = field(default_factory=lambda: _PIXELS)

    def _own_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = {name: self.naming.current(name.removeprefix("model.")) for name in stored}
        return {
            new: _finite(stored[old])
            if _BOUND.search(new)
            else self.naming.turned(new, stored[old])
            for old, new in names.items()
            if TOWERS.match(old) and not self.naming.ignores(new)
        }

    def write(
        self, stored: Mapping[str, Tensor], origin: str, quantize: bool, folder: Path
    ) -> None:
        """Writes model.onnx and its external data into `folder`. `origin` names the model."""
        with Weights(self._own_tensors(stored), origin) as weights, GraphWriter(folder) as writer:
            graph = _TowerGraph(weights, writer, quantize)
            graph.has_media = True
            width = self.input.type.tensor_type.shape.dim[-1].dim_value or 1
            rows = self.body.emit(graph, Values(self.input.name, width), "")
            weights.check_all_used()
            writer.op("Identity", [rows.name], EMBEDS)
            writer.nodes = fuse_residual_norms(writer.nodes)
            output = helper.make_tensor_value_info(
                EMBEDS, TensorProto.FLOAT, ["tokens", rows.width]
            )
            writer.save("tower", [self.input], [output])


@dataclass(frozen=True)
class Unquantized:
    """For a last matmul that is a hundredth of the work, and whose error nothing evens out."""

    module: Module

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        quantize, graph.quantize = graph.quantize, False
        x = self.module.emit(graph, x, scope)
        graph.quantize = quantize
        return x


class _TowerGraph(Graph):
    def linear(
        self, x: Values, modules: Mapping[str, int], bias: bool = False, is_gated: bool = False
    ) -> Values:
        """A module that was trained with bounds on its input and output is held to them."""
        if not any(f"{module}.input_min" in self.weights for module in modules):
            return super().linear(x, modules, bias, is_gated)
        parts = []
        for module, width in modules.items():
            output = super().linear(self._clip(x, f"{module}.input"), {module: width}, bias)
            parts.append(self._clip(output, f"{module}.output"))
        return self.op("Concat", *parts, axis=1)._replace(width=sum(modules.values()))

    def _clip(self, x: Values, name: str) -> Values:
        bounds = (self.weights.whole(f"{name}_{end}", (1,))[0] for end in ("min", "max"))
        return self.op("Clip", x, *(self.constant(np.array(bound)) for bound in bounds))


def _finite(bound: Tensor) -> Tensor:
    """A bound is one number, and infinite where there is none."""
    most = np.finfo(np.float32).max
    return Computed(
        bound.path, (1,), None, lambda _: [as_floats(x).clip(-most, most) for x in bound.chunks(1)]
    )


class Keys(BaseModel):
    """A part of a config file. Its fields have Transformers' names and defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Preprocessor(Keys):
    resample: int = 3
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: bool = True
    rescale_factor: Positive = 1 / 255
    image_mean: Rgb = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    def patches(self, size: int) -> Patches:
        patches = Patches(size, self.rescale_factor, self.image_mean, self.image_std)
        return patches if self.do_normalize else replace(patches, mean=(0, 0, 0), std=(1, 1, 1))


class ClipPreprocessor(Preprocessor):
    image_mean: Rgb = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)


class LongestEdge(Keys):
    longest_edge: PositiveInt


class _AxialRope(Keys):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


class Transformer(Keys):
    """A `vision_config`."""

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = Field(12, gt=0, le=1024)
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    rope_theta: Positive = 10_000
    rope_parameters: _AxialRope | None = None

    @property
    def head_size(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise InvalidConfig("num_attention_heads must divide hidden_size")
        return self.hidden_size // self.num_attention_heads

    @property
    def theta(self) -> float:
        return (self.rope_parameters and self.rope_parameters.rope_theta) or self.rope_theta


class Surroundings(NamedTuple):
    """What a tower's family needs besides the keys of config.json."""

    text: Family
    #: The keys of the processors for each.
    image: dict[str, Any]
    video: dict[str, Any]


class TowerFamily(Keys):
    """A subclass has the keys of a multimodal config.json, outside its `text_config`."""

    model_types: ClassVar[tuple[str, ...]]

    def tower(self, given: Surroundings) -> Tower:
        raise NotImplementedError

    def form(self, given: Surroundings) -> VisionFormat:
        """All that its processor in `despina.media.families` has to know."""
        raise NotImplementedError
