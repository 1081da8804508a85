"""Runs single operators of the library in a real ONNX Runtime session."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from despina.kernels import library, schema
from despina.runners.session import open_packed_session

#: Every build that this CPU can run, as the value of the `isa` attribute.
BUILDS = list(range(len(library.supported_instruction_sets())))


def run_node(node, feeds, threads=2):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
        for name, value in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output]
    model = helper.make_model(
        helper.make_graph([node], "one_node", inputs, outputs),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), schema.opset()],
    )
    return open_packed_session(model, Path("one_node.onnx"), threads).run(None, feeds)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
