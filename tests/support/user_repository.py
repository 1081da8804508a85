"""Triton repositories as users have them, made without any of Despina's code."""

import shutil

import onnx
from onnx import TensorProto, helper

from tests.support.exports import EXPORTS

_HOST = """
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(args["model_repository"] + "/1/weights.bin")

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        feeds = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        names = request.requested_output_names()
        outputs = zip(names, self.session.run(names, feeds))
        return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs])
"""
_TYPES = {TensorProto.INT64: "INT64", TensorProto.FLOAT: "FP32", TensorProto.BOOL: "BOOL"}


def add_python_model(folder, graph, max_batch_size=0):
    """A Python-backend model with the graph's own tensors, which only config.pbtxt declares."""
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text(_HOST)
    shutil.copyfile(graph, folder / "1/weights.bin")
    declared = onnx.load(graph).graph
    lines = ['backend: "python"', f"max_batch_size: {max_batch_size}"]
    for kind, values in (("input", declared.input), ("output", declared.output)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_value or -1 for dim in tensor.shape.dim[bool(max_batch_size) :]]
            data_type = f"TYPE_{_TYPES[tensor.elem_type]}"
            lines.append(f'{kind} {{ name: "{value.name}" data_type: {data_type} dims: {dims} }}')
    lines.append("instance_group { kind: KIND_CPU }")
    (folder / "config.pbtxt").write_text("\n".join(lines))


def widen_logits(model, width):
    """Pads the logits with ids that the tokenizer does not have, each likelier than any it has."""
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "narrow"
    last_axis = model.graph.output[0].type.tensor_type.shape.dim[-1]
    pads = [0] * 5 + [width - last_axis.dim_value]
    model.graph.initializer.append(helper.make_tensor("pads", TensorProto.INT64, [6], pads))
    model.graph.initializer.append(helper.make_tensor("fill", TensorProto.FLOAT, [], [50]))
    model.graph.node.append(helper.make_node("Pad", ["narrow", "pads", "fill"], ["logits"]))
    last_axis.dim_value = width
    return model


def onnx_repository(folder):
    """An image model and a language model twice, for the onnxruntime backend, with no configs."""
    image, scores = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, 224, 224])
        for name in ("data_0", "fc6_1")
    )
    identity = helper.make_node("Identity", ["data_0"], ["fc6_1"])
    models = {
        "densenet_onnx": helper.make_model(helper.make_graph([identity], "g", [image], [scores])),
        "tinyllama_onnx": onnx.load(EXPORTS / "llama-with-past/model.onnx"),
        "tinyllama_onnx_nocache": onnx.load(EXPORTS / "llama-no-cache/model.onnx"),
    }
    for name, model in models.items():
        (folder / name / "1").mkdir(parents=True)
        onnx.save(model, folder / name / "1/model.onnx", save_as_external_data=True)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
