"""DeepSeek's latent attention, which caches one short vector for all of a token's heads.

A head's keys and values are linear maps of that latent. So the query takes the first map, the
output takes the second, and the heads attend to the latent itself. Only rope cannot be moved so,
and it has a small key of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from despina.kernels import schema
from despina.models.config import Unsupported
from despina.models.graph import Graph, Values
from despina.models.layers.attention import MAX_HEAD_SIZE, Temperature
from despina.models.layers.norm import RmsNorm
from despina.models.layers.rope import Rope
from despina.models.quantization.blocks import Rows, as_floats, in_chunks
from despina.models.quantization.matrices import store_matrix

#: Transformers' norms of both latents take no notice of `rms_norm_eps`.
_EPSILON = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    num_heads: int
    latent_size: int
    #: Queries may pass through a latent too.
    query_rank: int | None
    #: The parts of a query's or key's head that rope leaves alone, and that it turns.
    plain_size: int
    rope_size: int
    value_size: int
    rope: Rope
    #: Whether rope turns neighbouring values, and not a head's two halves.
    is_interleaved: bool
    bias: bool = False
    temperature: Temperature | None = None

    def __post_init__(self) -> None:
        if self.latent_size > MAX_HEAD_SIZE:
            raise Unsupported("kv_lora_rank", self.latent_size)
        if self.rope_size % 2:
            raise Unsupported("qk_rope_head_dim", self.rope_size)

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope += "self_attn."
        queries, latent, key = self._project(graph, x, scope)
        if self.temperature:
            queries = graph.op("Mul", queries, self.temperature.factors(graph))
        heads = graph.reshape(queries, self.num_heads, self._head_size)
        plain, turned = (
            graph.reshape(part, self.num_heads * part.width)
            for part in graph.split(heads, [self.plain_size, self.rope_size])
        )
        norm = RmsNorm("kv_a_layernorm", _EPSILON).weight(graph, self.latent_size, scope)
        node = schema.paged_attention(
            (turned.name, key.name, latent.name),
            f"{scope}attended",
            num_heads=self.num_heads,
            num_kv_heads=1,
            head_size=self.rope_size,
            scale=self.rope.whole_head_gain**2 / self._head_size**0.5,
            rotary=self.rope.angles(graph),
            rotary_interleaved=self.is_interleaved,
            head_norms=("", "", norm),
            qk_norm_epsilon=_EPSILON,
            latent_queries=self._map_heads(graph, plain, scope, is_for_keys=True).name,
            latent_size=self.latent_size,
        )
        attended = Values(graph.writer.add(node), self.num_heads * self.latent_size)
        values = self._map_heads(graph, attended, scope, is_for_keys=False)
        return graph.linear(values, {f"{scope}o_proj": x.width}, self.bias)

    @property
    def _head_size(self) -> int:
        return self.plain_size + self.rope_size

    def _project(self, graph: Graph, x: Values, scope: str) -> list[Values]:
        """The queries, the latent, and the key that rope turns."""
        all_queries, kv_widths = (
            self.num_heads * self._head_size,
            [self.latent_size, self.rope_size],
        )
        kv = {f"{scope}kv_a_proj_with_mqa": sum(kv_widths)}
        if not self.query_rank:  # These queries never have a bias.
            queries = graph.linear(x, {f"{scope}q_proj": all_queries})
            return [queries, *graph.split(graph.linear(x, kv, self.bias), kv_widths)]
        both = graph.linear(x, {f"{scope}q_a_proj": self.query_rank} | kv, self.bias)
        queries, *others = graph.split(both, [self.query_rank, *kv_widths])
        queries = RmsNorm("q_a_layernorm", _EPSILON).emit(graph, queries, scope)
        return [graph.linear(queries, {f"{scope}q_b_proj": all_queries}), *others]

    def _map_heads(self, graph: Graph, x: Values, scope: str, is_for_keys: bool) -> Values:
        """Multiplies each head by its part of `kv_b_proj`. We never round those under 8 bits."""
        name = scope + ("k_b_proj" if is_for_keys else "v_b_proj")
        columns = self.latent_size if is_for_keys else self.value_size
        shape, weights = (self.num_heads, columns, x.width // self.num_heads), graph.weights
        # llama.cpp's converter parts the two, and turns the first.
        is_parted = f"{name}.weight" in weights
        stored = f"{name}.weight" if is_parted else f"{scope}kv_b_proj.weight"

        def read_heads() -> Iterator[Rows]:
            if is_parted:
                return (head[0] for head in weights.rows(stored, shape, 1))
            plain, size = self.plain_size, self.plain_size + self.value_size
            heads = weights.rows(stored, (self.num_heads * size, self.latent_size), size)
            return (as_floats(head[:plain]).T if is_for_keys else head[plain:] for head in heads)

        matrix = store_matrix(
            graph.writer,
            lambda at_once: (rows for head in read_heads() for rows in in_chunks(head, at_once)),
            (self.num_heads * columns, shape[2]),
            graph.quantize,
            form=weights.form([stored]) if is_parted or not is_for_keys else None,
            num_experts=self.num_heads,
        )
        node = schema.head_matmul(x.name, matrix.of_experts(f"{name}.heads"), name, shape)
        return Values(graph.writer.add(node), self.num_heads * columns)
