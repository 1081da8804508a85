"""Runs single operators of the library in a real ONNX Runtime session."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from despina.kernels import library, schema
from despina.runners.session import open_packed_session

#: Every build that this CPU can run, as the value of the `isa` attribute. test_amx.py has one more.
BUILDS = [
    library.INSTRUCTION_SETS.index(name)
    for name in library.supported_instruction_sets()
    if name != "amx_avx2"
]


def make_model(nodes, feeds, outputs):
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(k, helper.np_dtype_to_tensor_dtype(v.dtype), None) for k, v in feeds.items()],
        [declare(name, TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1), schema.opset()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run_node(node, feeds, threads=2):
    model = make_model([node], feeds, node.output)
    return open_packed_session(model, Path("model.onnx"), threads).run(None, feeds)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def peak_value(build, bits, table=()):
    """What a group's largest value is rounded to."""
    return 120 if build == "vnni_amd" and bits == 4 and not table else 127


def as_int8(x, by_pairs, peak):
    bounded = np.hstack([x, x[:, ::2] + x[:, 1::2]]) if by_pairs else x
    factor = np.float32(peak) / np.abs(bounded).max(-1, keepdims=True)
    return np.rint(x.astype(np.float64) * factor) / factor
