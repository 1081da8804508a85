"""Tiny exports by Optimum and onnxruntime-genai, and Transformers' answers for the same weights.

scripts/references/make_exports.sh remakes them. An export is named for its model and its kind.
"""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from despina.convert import SourceSettings, prepare
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.settings import DecoderSettings

EXPORTS = Path(__file__).parents[1] / "data" / "exports"
TOKENIZER = EXPORTS / "tokenizer"


def completions(export):
    return json.loads((EXPORTS / "reference.json").read_text())[export.split("-")[0]]


def export_folder(export, folder, edit=None):
    """The export with its tokenizer, as the exporter left it unless `edit` changes the graph."""
    shutil.copytree(EXPORTS / export, folder)
    shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)
    if edit:
        model = onnx.load(graph_in(folder), load_external_data=False)
        edit(model)
        graph_in(folder).write_bytes(model.SerializeToString())
    return folder


def without_config(folder):
    """Such an export cannot be rebuilt, so it runs on the stock runner."""
    (folder / "config.json").unlink()
    return folder


def graph_in(folder):
    return next(folder.glob("*.onnx"))


def genai_logits(folder, token_ids, float_activations=False):
    """Every position's logits from a genai build, in one plain run of ONNX Runtime."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.load(graph_in(folder))
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if float_activations and attribute.name == "accuracy_level":
            attribute.i = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    no_past = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    feeds = {tensor.name: no_past for tensor in session.get_inputs()}
    feeds["input_ids"] = np.array([token_ids])
    feeds["attention_mask"] = np.ones_like(feeds["input_ids"])
    return session.run(["logits"], feeds)[0][0]


def rounding_noise(folder, token_ids, logits):
    """How far `logits` are from a 4-bit build's exact ones, as a multiple of how far plain ONNX
    Runtime's are. Both round activations to 8 bits, each in its own way."""
    exact = genai_logits(folder, token_ids, float_activations=True)
    return np.linalg.norm(logits - exact) / np.linalg.norm(genai_logits(folder, token_ids) - exact)


def open_export(folder, quantization="auto", **settings):
    prepared = prepare(str(folder), SourceSettings(quantization=quantization))
    settings = DecoderSettings(threads=1, kv_cache_memory_bytes=2**21, **settings)
    return open_runner(prepared.folder, prepared.manifest, settings)


def run_together(runner, sequences, seed=0):
    """Every position's logits for each sequence, from ragged steps over interleaved blocks.

    A sequence's first half goes in random chunks, and the rest mostly a token at a time.
    """
    rng = random.Random(seed)
    batch, logits = DirectBatch(runner), [[] for _ in sequences]
    while any(len(rows) < len(tokens) for rows, tokens in zip(logits, sequences, strict=True)):
        news = []
        for rows, tokens in zip(logits, sequences, strict=True):
            is_chunk = len(rows) < len(tokens) // 2 or rng.random() < 0.1
            news.append(tokens[len(rows) :][: rng.randint(2, 20) if is_chunk else 1])
        found = iter(batch.run(news, num_outputs=None).logits)
        for rows, new in zip(logits, news, strict=True):
            rows += [next(found) for _ in new]
    return [np.array(rows) for rows in logits]


def logprob_error(runner, export):
    """The largest distance from the logprobs that Transformers gave its own greedy tokens."""
    cases = completions(export)
    results = run_together(runner, [case["prompt_ids"] + case["output_ids"] for case in cases])
    errors = []
    for case, logits in zip(cases, results, strict=True):
        rows = logits[len(case["prompt_ids"]) - 1 : -1]
        logprobs = rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)
        errors += list(logprobs[np.arange(len(rows)), case["output_ids"]] - case["logprobs"])
    return np.abs(errors).max()


def rename(model, old, new):
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = new if value.name == old else value.name
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]


def prepend(model, *nodes):
    later = list(model.graph.node)
    del model.graph.node[:]
    model.graph.node.extend([*nodes, *later])


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values)))


def take_logits_to_keep(model):
    """As Transformers' models do when that argument is exported."""
    logits = model.graph.output[0]
    rename(model, "logits", "all_logits")
    logits.name = "logits"
    model.graph.input.append(
        helper.make_tensor_value_info("num_logits_to_keep", onnx.TensorProto.INT64, [])
    )
    model.graph.node.extend(
        [
            constant("minus_one", [-1]),
            constant("far", [2**31]),
            constant("token_axis", [1]),
            helper.make_node("Mul", ["num_logits_to_keep", "minus_one"], ["first"]),
            helper.make_node("Slice", ["all_logits", "first", "far", "token_axis"], ["logits"]),
        ]
    )
