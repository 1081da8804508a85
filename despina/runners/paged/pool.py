"""Sorts a graph's stateful layers into groups, and holds each group's blocks.

kernels/src/attention.h draws the inside of a block.
"""

import math
import mmap
from collections.abc import Iterable

import onnx

from despina.kernels import schema
from despina.kv_cache.spec import FullAttention, Group, KvLayout, Recurrent, SlidingWindow, Spec
from despina.protocol.step import MAX_LOGGED
from despina.runners.memory import Pages
from despina.runners.stored import attributes
from despina.settings import DecoderSettings

#: Bytes for each value, in the order of the C enum.
KV_DTYPES = {"float32": 4, "float16": 2, "int8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_HEAD_ALIGNMENT = 16
_STATE_ALIGNMENT = 64
_FLOAT_BYTES = 4
_LEAST_PADDED_BYTES = 6 * mmap.PAGESIZE
_GROUP_INPUTS = (schema.KV_POOL, schema.BLOCK_TABLES)


class KvPools:
    """Each group has addresses for the whole budget, but only blocks in use have memory."""

    def __init__(self, layout: KvLayout) -> None:
        self.layout = layout
        sizes = [group.block_bytes for group in layout.groups]
        self._pages = [Pages(layout.budget_bytes // size * size) for size in sizes]
        #: For each group, a row for each block, which holds all the group's layers.
        self.pools = [
            pages.bytes.reshape(-1, size) for pages, size in zip(self._pages, sizes, strict=True)
        ]

    def copy_block(self, group: int, source: int, target: int) -> None:
        self.pools[group][target] = self.pools[group][source]

    def touch_block(self, group: int, block: int) -> None:
        self.pools[group][block, :: mmap.PAGESIZE] = 0

    def discard_block(self, group: int, block: int) -> None:
        size = self.layout.groups[group].block_bytes
        self._pages[group].discard(block * size, size)

    def clear(self) -> None:
        for pages in self._pages:
            pages.clear()


def kv_dtype_of(settings: DecoderSettings) -> str:
    return "float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype


def group_input(name: str, group: int) -> str:
    """What a group calls its own `kv_pool` or `block_tables`."""
    return f"{name}.{group}" if group else name


def lay_out_pool(
    nodes: Iterable[onnx.NodeProto],
    *,
    kv_dtype: str,
    block_size: int,
    integer_math: bool,
    isa: int,
    threads: int,
) -> tuple[Group, ...]:
    """Gives every stateful node its load-time attributes, and its group's inputs."""
    attention = {
        "kv_dtype": list(KV_DTYPES).index(kv_dtype),
        "block_size": block_size,
        "integer_math": int(integer_math),
        "latent_size": 0,
        "first_seen": 0,
    }
    layers = [(node, spec) for node in nodes if (spec := _spec_of(node))]
    sizes: dict[Spec, int] = {}
    places: dict[str, tuple[int, int]] = {}
    for node, spec in sorted(layers, key=lambda layer: isinstance(layer[1], Recurrent)):
        if source := attributes(node).get("kv_source"):
            group, offset = places[source.decode()]
        else:
            offset = sizes.get(spec, 0)
            sizes[spec] = offset + _layer_bytes(node, kv_dtype, block_size)
            group = list(sizes).index(spec)
        places[node.name] = group, offset
        chosen = {"isa": isa, "threads": threads, "pool_offset": offset}
        if not isinstance(spec, Recurrent):
            chosen |= {key: attention[key] for key in attention if key not in attributes(node)}
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in chosen.items())
        node.input[:] = [group_input(n, group) if n in _GROUP_INPUTS else n for n in node.input]
    return tuple(
        Group(spec, _padded(size) if len(sizes) > 1 else size) for spec, size in sizes.items()
    )


def groups_of(nodes: Iterable[onnx.NodeProto], settings: DecoderSettings) -> tuple[Group, ...]:
    """For the nodes of a graph that will not be run."""
    kv_dtype, size = kv_dtype_of(settings), settings.block_size
    return lay_out_pool(
        nodes, kv_dtype=kv_dtype, block_size=size, integer_math=False, isa=0, threads=1
    )


def declare_group_inputs(graph: onnx.GraphProto, groups: tuple[Group, ...]) -> None:
    """Puts each group's inputs in the place of the stored graph's single pool and table."""
    for sources in (each for each in graph.input if each.name == schema.STATE_SOURCES):
        sources.type.tensor_type.shape.dim.add(dim_value=2)
    for stored in [each for each in graph.input if each.name in _GROUP_INPUTS]:
        graph.input.remove(stored)
        for group, (spec, _) in enumerate(groups):
            if stored.name == schema.KV_POOL or not isinstance(spec, Recurrent):
                name, kind = group_input(stored.name, group), stored.type.tensor_type.elem_type
                graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None, None]))


def _spec_of(node: onnx.NodeProto) -> Spec | None:
    if node.op_type == schema.PAGED_ATTENTION:
        window = attributes(node)["window"]
        return SlidingWindow(window) if window else FullAttention()
    return Recurrent() if schema.state_shapes(node) else None


def _layer_bytes(node: onnx.NodeProto, kv_dtype: str, block_size: int) -> int:
    if shapes := schema.state_shapes(node):
        floats = sum(map(math.prod, shapes)) + MAX_LOGGED * _log_entry_floats(node)
        return _round_up(_FLOAT_BYTES * floats, _STATE_ALIGNMENT)
    shape = attributes(node)
    sizes = shape["head_size"], shape.get("latent_size") or shape["head_size"]
    dims = sum(_round_up(size, _HEAD_ALIGNMENT) for size in sizes)
    return int(block_size * shape["num_kv_heads"] * (dims * KV_DTYPES[kv_dtype] + 2 * _FLOAT_BYTES))


def _log_entry_floats(node: onnx.NodeProto) -> int:
    """kernels/src/recurrent.h draws it."""
    match schema.state_shapes(node):
        case [(heads, panels, key_size, columns)]:
            return int(
                heads * (panels * columns + 1) + attributes(node)["num_key_heads"] * key_size
            )
    return int(attributes(node)["channels"])


def _padded(block_bytes: int) -> int:
    """Memory passes between groups in whole pages. Only a toy model's blocks have to share them."""
    return _round_up(block_bytes, mmap.PAGESIZE if block_bytes >= _LEAST_PADDED_BYTES else 1)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
