"""Gives each attention layer its place in a block. kernels/src/attention.h draws the inside."""

from collections.abc import Iterable

import onnx

from despina.kernels import schema
from despina.runners.stored import attributes

#: Bytes for each value, in the order of the C enum.
KV_DTYPES = {"float32": 4, "float16": 2, "int8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_HEAD_ALIGNMENT = 16
_SCALE_BYTES = 4


def lay_out_pool(
    nodes: Iterable[onnx.NodeProto],
    *,
    kv_dtype: str,
    block_size: int,
    integer_math: bool,
    isa: int,
    threads: int,
) -> int:
    """Adds the load-time attributes to every attention node, and returns a block's bytes."""
    block_bytes = 0
    offsets: dict[bytes, int] = {}
    for node in nodes:
        if node.op_type != schema.PAGED_ATTENTION:
            continue
        shape = attributes(node)
        offsets[node.name.encode()] = offsets.get(shape.get("kv_source", b""), block_bytes)
        chosen = {
            "isa": isa,
            "threads": threads,
            "kv_dtype": list(KV_DTYPES).index(kv_dtype),
            "block_size": block_size,
            "pool_offset": offsets[node.name.encode()],
            "integer_math": int(integer_math),
        }
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in chosen.items())
        if "kv_source" in shape:
            continue
        padded_size = shape["head_size"] + -shape["head_size"] % _HEAD_ALIGNMENT
        head_bytes = padded_size * KV_DTYPES[kv_dtype] + _SCALE_BYTES
        block_bytes += 2 * block_size * shape["num_kv_heads"] * head_bytes
    return block_bytes
