"""The graph that turns one tile into tokens: a SigLIP encoder, and Idefics3's connector.

A run is always one tile, so a picture's embedding never depends on what else is being encoded.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from despina.formats.vision import EMBEDS, FORMAT_FILE, PIXELS
from despina.models.quantization.matrices import FloatMatrix, Matrix, QuantizedMatrix, store_matrix
from despina.models.readers.safetensors import read_tensors
from despina.models.readers.weights import TOWERS, Weights
from despina.models.towers.idefics3 import (
    CONNECTOR,
    ENCODER,
    VisionArchitecture,
)
from despina.models.writer import MICROSOFT, GraphWriter
from despina.protocol.step import Floats
from despina.sources.settings import Quantization
from despina.sources.source import Source


def write_vision_graph(
    source: Source, architecture: VisionArchitecture, quantization: Quantization, folder: Path
) -> None:
    """Writes model.onnx, its external data and the format file into `folder`."""
    form = architecture.form
    tensors = {
        "model." + name.removeprefix("model."): tensor
        for name, tensor in read_tensors(source).items()
        if TOWERS.match(name)
    }
    with Weights(tensors, source.origin) as weights, GraphWriter(folder) as writer:
        # Always 8 bits: arithmetic bounds its speed, so 4 would only cost accuracy.
        _Builder(architecture, weights, writer, quantize=quantization != "none").build()
        weights.check_all_used()
        declare = helper.make_tensor_value_info
        writer.save(
            "vision",
            [declare(PIXELS, TensorProto.UINT8, [form.tile_size, form.tile_size, 3])],
            [declare(EMBEDS, TensorProto.FLOAT, [form.tokens_per_tile, form.hidden_size])],
        )
    (folder / FORMAT_FILE).write_text(form.model_dump_json(indent=2) + "\n", "utf-8")


class _Builder:
    def __init__(
        self, model: VisionArchitecture, weights: Weights, writer: GraphWriter, quantize: bool
    ) -> None:
        self._model = model
        self._config = model.encoder
        self._width = model.encoder.hidden_size
        self._weights = weights
        self._writer = writer
        self._quantize = quantize

    def build(self) -> None:
        hidden = self._embed(self._normalized_pixels())
        for index in range(self._config.num_hidden_layers):
            prefix = f"{ENCODER}encoder.layers.{index}."
            for name, block in (("layer_norm1", self._attention), ("layer_norm2", self._mlp)):
                update = block(self._norm(hidden, prefix + name), prefix)
                hidden = self._writer.op("Add", [hidden, update], f"{update}.sum")
        self._connect(self._norm(hidden, f"{ENCODER}post_layernorm"))

    def _normalized_pixels(self) -> str:
        writer, options = self._writer, self._model.preprocessor
        # Pixels past the last whole patch are not seen.
        edge = self._config.patches_per_side * self._config.patch_size
        bounds = {"starts": [0, 0], "ends": [edge, edge]}
        names = [writer.constant(f"crop.{name}", np.array(each)) for name, each in bounds.items()]
        values = writer.op("Slice", [PIXELS, *names], "crop")
        values = writer.op("Cast", [values], "floats", to=TensorProto.FLOAT)
        steps = {"Mul": options.rescale_factor, "Sub": options.image_mean, "Div": options.image_std}
        for op_type, operand in steps.items():
            constant = writer.constant(f"pixels.{op_type}.by", np.array(operand, np.float32))
            values = writer.op(op_type, [values, constant], f"pixels.{op_type}")
        return values

    def _embed(self, pixels: str) -> str:
        """A convolution whose stride is its size is a matmul of each patch."""
        side, size, width = self._config.patches_per_side, self._config.patch_size, self._width
        module = f"{ENCODER}embeddings.patch_embedding"
        kernel = self._weights.whole(f"{module}.weight", (width, 3, size, size))
        matrix = self._float_matrix(kernel.transpose(0, 2, 3, 1).reshape(width, -1))
        patches = self._multiply(self._squares(pixels, side, size), matrix, [module], width)
        table = f"{ENCODER}embeddings.position_embedding.weight"
        positions = self._weights.chunks(table, (side**2, width))
        self._writer.view(table, self._writer.store(positions), (side**2, width))
        return self._writer.op("Add", [patches, table], "embeddings")

    def _attention(self, normed: str, prefix: str) -> str:
        writer, width = self._writer, self._width
        modules = [f"{prefix}self_attn.{letter}_proj" for letter in "qkv"]
        qkv = self._reshape(self._linear(normed, modules, width, width), [1, -1, 3 * width])
        parts = [f"{prefix}{name}" for name in ("queries", "keys", "values")]
        writer.op("Split", [qkv], *parts, axis=-1, num_outputs=3)
        attended = writer.op(
            "MultiHeadAttention",
            parts,
            f"{prefix}attended",
            domain=MICROSOFT,
            num_heads=self._config.num_attention_heads,
        )
        rows = self._reshape(attended, [-1, width])
        return self._linear(rows, [f"{prefix}self_attn.out_proj"], width, width)

    def _mlp(self, normed: str, prefix: str) -> str:
        width, size = self._width, self._config.intermediate_size
        inner = self._linear(normed, [f"{prefix}mlp.fc1"], width, size)
        approximate = "none" if self._config.hidden_act == "gelu" else "tanh"
        inner = self._writer.op("Gelu", [inner], f"{inner}.activated", approximate=approximate)
        return self._linear(inner, [f"{prefix}mlp.fc2"], size, width)

    def _connect(self, hidden: str) -> None:
        scale = self._model.scale_factor
        shape = (self._model.form.hidden_size, self._width * scale**2)
        weight = self._weights.whole(f"{CONNECTOR}modality_projection.proj.weight", shape)
        squares = self._squares(hidden, self._config.patches_per_side // scale, scale)
        self._writer.add(self._float_matrix(weight).multiply(squares, EMBEDS))

    def _squares(self, cells: str, per_side: int, size: int) -> str:
        """Cuts a grid of cells into squares of `size` by `size`, each laid out as one row."""
        strips = self._reshape(cells, [per_side, size, per_side, -1])
        squares = self._writer.op("Transpose", [strips], f"{cells}.squares", perm=[0, 2, 1, 3])
        return self._reshape(squares, [per_side**2, -1])

    def _linear(self, values: str, modules: Sequence[str], inputs: int, outputs: int) -> str:
        """One matmul for `modules` side by side, each with this many outputs."""

        def read_rows(at_once: int) -> Iterator[Floats]:
            for module in modules:
                yield from self._weights.chunks(f"{module}.weight", (outputs, inputs), at_once)

        shape = (len(modules) * outputs, inputs)
        matrix = store_matrix(self._writer, read_rows, shape, self._quantize)
        return self._multiply(values, matrix, modules, outputs)

    def _multiply(self, values: str, matrix: Matrix, modules: Sequence[str], outputs: int) -> str:
        node = matrix.multiply(values, modules[0])
        biases = [self._weights.whole(f"{name}.bias", (outputs,)) for name in modules]
        # MatMulNBits has two optional inputs before its bias.
        node.input.extend(["", ""] if isinstance(matrix, QuantizedMatrix) else [])
        node.input.append(self._writer.constant(f"{modules[0]}.bias", np.concatenate(biases)))
        return self._writer.add(node)

    def _float_matrix(self, weight: Floats) -> Matrix:
        """For the first and the last matmul, which are a hundredth of the work."""
        shape = (weight.shape[0], weight.shape[1])
        return FloatMatrix(self._writer, shape, self._writer.store([weight]))

    def _norm(self, values: str, module: str) -> str:
        parameters = [
            self._writer.constant(name, self._weights.whole(name, (self._width,)))
            for name in (f"{module}.weight", f"{module}.bias")
        ]
        epsilon = self._config.layer_norm_eps
        return self._writer.op("LayerNormalization", [values, *parameters], module, epsilon=epsilon)

    def _reshape(self, values: str, shape: list[int]) -> str:
        constant = self._writer.constant(f"{values}.shape", np.array(shape))
        return self._writer.op("Reshape", [values, constant], f"{values}.reshaped")
