"""The one decoder-only transformer, which each family's data shapes into its packed graph."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.models.architecture import Architecture, Layer
from despina.models.quantization.calibration import Samples
from despina.models.quantization.matrices import Matrix, store_matrix
from despina.models.readers.safetensors import Weights
from despina.models.rope import Rope
from despina.models.writer import MICROSOFT, GraphWriter
from despina.protocol.step import Floats


class _Stream(NamedTuple):
    """The hidden state is `residual + update`. The next norm adds them, in the same node."""

    residual: str
    update: str | None = None


class _Values(NamedTuple):
    """The input of a linear module."""

    name: str
    width: int


class Transformer:
    """With `quantize`, weights get 8 bits. With `samples` as well, those in the layers get 4."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        writer: GraphWriter,
        quantize: bool,
        samples: Samples | None = None,
    ) -> None:
        self._model = architecture
        self._config = architecture.config
        self._family = architecture.family
        self._layout = architecture.family.layout
        self._weights = weights
        self._writer = writer
        self._quantize = quantize
        self._samples = samples
        self._linear_inputs: dict[str, _Values] = {}
        self._angles: dict[Rope, tuple[str, str]] = {}

    def build(self) -> None:
        self._add_nodes(schema.HIDDEN_STATES)
        self._save(self._config.hidden_size)

    def build_probe(self) -> dict[str, slice]:
        """Makes the hidden states hold every linear module's input, and says where each is."""
        self._add_nodes(self._layout.final_norm)
        inputs = self._linear_inputs
        self._writer.op(
            "Concat", [each.name for each in inputs.values()], schema.HIDDEN_STATES, axis=1
        )
        bounds = [0, *accumulate(each.width for each in inputs.values())]
        self._save(bounds[-1])
        return {name: slice(*pair) for name, pair in zip(inputs, pairwise(bounds), strict=True)}

    def _save(self, hidden_size: int) -> None:
        self._weights.check_all_used()
        self._writer.save(self._config.vocab_size, hidden_size, self._model.context_length)

    def _add_nodes(self, hidden_states: str) -> None:
        embedding, head = self._vocabulary_tables()
        stream = _Stream(self._embed(embedding))
        for index, layer in enumerate(self._model.layers):
            prefix = f"{self._layout.layers}.{index}."
            stream = self._attention(stream, prefix, layer, index == len(self._model.layers) - 1)
            stream = self._mlp(stream, prefix)
        hidden, _ = self._norm(stream, self._layout.final_norm, hidden_states)
        self._writer.add(head.multiply(hidden.name, schema.LOGITS))

    def _vocabulary_tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head: one stored matrix if they are tied. Never under 8 bits."""
        shape = (self._config.vocab_size, self._config.hidden_size)
        names = [f"{self._layout.embedding}.weight", f"{self._layout.head}.weight"]
        if self._config.tie_word_embeddings:
            names = [name for name in names if name in self._weights] or names[:1]
            # As in Transformers, a stored head that differs wins over what the config says.
            chunks = zip(*(self._weights.chunks(name, shape) for name in names), strict=True)
            if len(names) == 2 and all(np.array_equal(*pair) for pair in chunks):
                del names[1]
        tables = [self._table(name, shape, self._quantize) for name in names]
        return tables[0], tables[-1]

    def _table(self, name: str, shape: tuple[int, int], quantized: bool) -> Matrix:
        read_rows = partial(self._weights.chunks, name, shape)
        return store_matrix(self._writer, read_rows, shape, quantized)

    def _embed(self, table: Matrix) -> str:
        writer, width = self._writer, self._config.hidden_size
        rows = table.look_up(schema.INPUT_IDS, self._layout.embedding)
        if self._family.scales_embeddings:
            scale = writer.constant(f"{rows}.scale", np.array(math.sqrt(width), np.float32))
            rows = writer.op("Mul", [rows, scale], f"{rows}.scaled")
        if module := self._layout.position_embedding:
            shape = (self._config.max_position_embeddings, width)
            table = self._table(f"{module}.weight", shape, quantized=False)
            rows = writer.op("Add", [rows, table.look_up(schema.POSITIONS, module)], "embeddings")
        if self._family.takes_prompt_embeds:
            writer.inputs += schema.prompt_embeds_inputs(width)
            rows = writer.op("ScatterND", [rows, schema.EMBEDS_TOKENS, schema.EMBEDS_ROWS], "inset")
        return rows

    def _attention(self, stream: _Stream, prefix: str, layer: Layer, is_last: bool) -> _Stream:
        layout, config, head_size = self._layout, self._config, self._model.head_size
        queries, keys = config.num_attention_heads * head_size, self._model.num_kv_heads * head_size
        normed, residual = self._norm(stream, prefix + layout.attention_norm)
        qkv = self._linear(normed, [prefix + name for name in layout.qkv], [queries, keys, keys])
        node = schema.paged_attention(
            qkv,
            f"{prefix}attended",
            num_heads=config.num_attention_heads,
            num_kv_heads=self._model.num_kv_heads,
            head_size=head_size,
            scale=(config.query_pre_attn_scalar or head_size) ** -0.5,
            rotary=self._rotary_angles(layer.rope) if layer.rope else None,
            window=layer.window,
            head_norms=(*(self._qk_norm(prefix) or ("", "")), ""),
            qk_norm_epsilon=config.rms_norm_eps,
        )
        attended = self._writer.add(node)
        if is_last:
            # Every key and value is written by now, so only the wanted rows need to go on.
            attended, residual = (
                self._writer.op("Gather", [rows, schema.OUTPUT_ROWS], f"{rows}.wanted")
                for rows in (attended, residual)
            )
        output = _Values(attended, queries)
        update = self._linear(output, [prefix + layout.attention_output], [config.hidden_size])
        return _Stream(residual, self._norm_update(update, prefix, layout.norm_after_attention))

    def _mlp(self, stream: _Stream, prefix: str) -> _Stream:
        layout, writer, size = self._layout, self._writer, self._model.mlp_size
        normed, residual = self._norm(stream, prefix + layout.mlp_norm)
        modules = [prefix + name for name in layout.mlp_input]
        if self._family.gated_mlp:
            gate, up = f"{prefix}gate", f"{prefix}up"
            both = self._linear(normed, modules, [size, size])
            writer.op("Split", [both], gate, up, axis=-1, num_outputs=2)
            inner = writer.op("Mul", [self._activation(gate), up], f"{prefix}gated")
        else:
            inner = self._activation(self._linear(normed, modules, [size]))
        output = _Values(inner, size)
        update = self._linear(output, [prefix + layout.mlp_output], [self._config.hidden_size])
        return _Stream(residual, self._norm_update(update, prefix, layout.norm_after_mlp))

    def _activation(self, values: str) -> str:
        output = f"{values}.activated"
        if self._config.hidden_act in ("silu", "swish"):
            sigmoid = self._writer.op("Sigmoid", [values], f"{values}.sigmoid")
            return self._writer.op("Mul", [values, sigmoid], output)
        approximate = "none" if self._config.hidden_act == "gelu" else "tanh"
        return self._writer.op("Gelu", [values], output, approximate=approximate)

    def _linear(self, inputs: _Values, modules: Sequence[str], widths: Sequence[int]) -> str:
        """One matmul for `modules` side by side. A checkpoint may have fused them already."""
        writer, output = self._writer, modules[0]
        self._linear_inputs[output] = inputs
        columns = dict(zip(modules, widths if len(modules) > 1 else [sum(widths)], strict=True))
        node = self._multiply(inputs, columns, output)
        schema.tag_projection(node, columns)
        writer.add(node)
        if not any(f"{module}.bias" in self._weights for module in modules):
            return output
        biases = [self._weights.whole(f"{name}.bias", (width,)) for name, width in columns.items()]
        bias = writer.constant(f"{output}.bias", np.concatenate(biases))
        return writer.op("Add", [output, bias], f"{output}.biased")

    def _multiply(self, inputs: _Values, columns: dict[str, int], output: str) -> NodeProto:
        writer, shape = self._writer, (sum(columns.values()), inputs.width)
        if not self._quantize:
            matrix = np.concatenate(list(self._rows(columns, inputs.width, shape[0])))
            weight = writer.view(f"{output}.weight", writer.store([matrix.T]), shape[::-1])
            return helper.make_node("MatMul", [inputs.name, weight], [output], output)
        samples = self._samples.inputs_of(output) if self._samples else None
        read_rows = partial(self._rows, columns, inputs.width)
        return store_matrix(writer, read_rows, shape, True, samples).multiply(inputs.name, output)

    def _rows(self, modules: dict[str, int], inputs: int, at_once: int) -> Iterator[Floats]:
        for module, outputs in modules.items():
            if self._layout.transposed:
                yield self._weights.whole(f"{module}.weight", (inputs, outputs)).T
            else:
                yield from self._weights.chunks(f"{module}.weight", (outputs, inputs), at_once)

    def _norm(self, stream: _Stream, module: str, output: str = "") -> tuple[_Values, str]:
        """The normalised hidden state, and the hidden state itself."""
        writer, width = self._writer, self._config.hidden_size
        output, epsilon = output or module, self._config.rms_norm_eps
        gains = self._norm_gains(module, width)
        weight = writer.constant(f"{module}.weight", gains)
        addends = [name for name in stream if name]
        total = f"{module}.input" if stream.update else stream.residual
        if self._family.norm == "layer":
            if stream.update:
                writer.op("Add", addends, total)
            bias = writer.constant(
                f"{module}.bias", self._weights.whole(f"{module}.bias", (width,))
            )
            writer.op("LayerNormalization", [total, weight, bias], output, epsilon=epsilon)
        elif stream.update:
            fused, outputs = "SkipSimplifiedLayerNormalization", (output, "", "", total)
            writer.op(fused, [*addends, weight], *outputs, domain=MICROSOFT, epsilon=epsilon)
        else:
            writer.op("SimplifiedLayerNormalization", [total, weight], output, epsilon=epsilon)
        return _Values(output, width), total

    def _norm_update(self, update: str, prefix: str, module: str | None) -> str:
        return self._norm(_Stream(update), prefix + module)[0].name if module else update

    def _qk_norm(self, prefix: str) -> tuple[str, str] | None:
        if self._layout.qk_norm is None:
            return None
        query, key = (
            self._writer.constant(module, self._norm_gains(module, self._model.head_size))
            for module in (prefix + name for name in self._layout.qk_norm)
        )
        return query, key

    def _norm_gains(self, module: str, width: int) -> Floats:
        stored = self._weights.whole(f"{module}.weight", (width,))
        return stored + 1 if self._family.norm == "rms_plus_one" else stored

    def _rotary_angles(self, rope: Rope) -> tuple[str, str]:
        """Layers that rotate alike share one node."""
        if rope not in self._angles:
            name = f"rotary.{len(self._angles)}"
            values = np.array(rope.inverse_frequencies, np.float32)
            frequencies = self._writer.constant(f"{name}.frequencies", values)
            self._angles[rope] = cos, sin = f"{name}.cos", f"{name}.sin"
            self._writer.add(schema.rotary_angles(frequencies, cos, sin, rope.amplitude))
        return self._angles[rope]
