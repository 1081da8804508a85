"""Runs the Arm builds of the operators under qemu, in the place of an ONNX Runtime session."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from despina.kernels import compiler, library

_SOURCES = compiler.LIBRARIES[compiler.LIBRARY]
_HOST = Path(__file__).parent / "c/host.c"


def build_host(folder):
    """The library as an Arm machine would compile it, but linked into one static program."""
    cross = ["aarch64-linux-gnu-gcc", f"-I{_SOURCES[0].parent}", "-Werror"]
    compiler.build(folder / "host", [*_SOURCES, _HOST], cross, "aarch64", linkage="-static")
    return folder / "host"


class Emulator:
    """c/host.c describes the conversation."""

    def __init__(self, host, cpu):
        self._process = subprocess.Popen(
            ["qemu-aarch64", "-cpu", cpu, host], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.instruction_sets = library.name_instruction_sets(*self._read_numbers(1))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run_node(self, node, inputs, dtypes):
        parts = [_blob(node.op_type.encode()), _numbers(len(node.attribute))]
        for each in node.attribute:
            is_float = each.type == AttributeProto.FLOAT
            value = struct.pack("<f", each.f) if is_float else _numbers(each.i)
            parts += [_blob(each.name.encode()), _blob(value)]
        parts.append(_numbers(len(inputs)))
        for each in inputs:
            parts += [_numbers(each.ndim, *each.shape), _blob(each.tobytes())]
        self._process.stdin.write(b"".join([*parts, _numbers(len(dtypes))]))
        self._process.stdin.flush()
        if error := self._read_blob():
            raise RuntimeError(error.decode())
        outputs = []
        for dtype in dtypes:
            shape = self._read_numbers(*self._read_numbers(1))
            outputs.append(np.frombuffer(self._read_blob(), dtype).reshape(shape))
        if (written := self._read_blob()) != inputs[0].tobytes():
            inputs[0].flat = np.frombuffer(written, inputs[0].dtype)
        return outputs

    def _read_numbers(self, count):
        return struct.unpack(f"<{count}q", self._process.stdout.read(8 * count))

    def _read_blob(self):
        return self._process.stdout.read(*self._read_numbers(1))


class EmulatedSession:
    """For a model of one node."""

    def __init__(self, emulator, serialized, *_, **__):
        self._emulator, self._graph = emulator, onnx.load_from_string(serialized).graph

    def run(self, _, feeds):
        [node] = self._graph.node
        tensors = {each.name: numpy_helper.to_array(each) for each in self._graph.initializer}
        tensors |= feeds | {"": np.array(0)}
        kinds = [each.type.tensor_type.elem_type for each in self._graph.output]
        dtypes = [helper.tensor_dtype_to_np_dtype(kind) for kind in kinds]
        return self._emulator.run_node(node, [tensors[name] for name in node.input], dtypes)


def _numbers(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _blob(data):
    return _numbers(len(data)) + data
