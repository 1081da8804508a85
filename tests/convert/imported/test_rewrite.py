import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.exports import (
    EXPORTS,
    constant,
    export_folder,
    genai_logits,
    logprob_error,
    open_export,
    rounding_noise,
    run_together,
)

SEQUENCES = [list(range(40)), list(range(100, 109)), list(range(60, 82))]


def attention_nodes(model):
    return [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]


def with_attributes(**values):
    def edit(model):
        for node in attention_nodes(model):
            kept = [attribute for attribute in node.attribute if attribute.name not in values]
            del node.attribute[:]
            node.attribute.extend(kept + [helper.make_attribute(*item) for item in values.items()])

    return edit


def add_head_sinks(model):
    model.graph.initializer.append(numpy_helper.from_array(np.ones(4, np.float32), "sinks"))
    attention_nodes(model)[0].input[11] = "sinks"


def scale_logits_by(tensor, power=1):
    """Makes the answer depend on a tensor's number of columns, which packing changes."""

    def edit(model):
        next(node for node in model.graph.node if "logits" in node.output).output[0] = "unscaled"
        model.graph.node.extend(
            [
                helper.make_node("Shape", [tensor], ["columns"], start=1),
                helper.make_node("Cast", ["columns"], ["count"], to=onnx.TensorProto.FLOAT),
                constant("power", np.float32(power)),
                helper.make_node("Pow", ["count", "power"], ["factor"]),
                helper.make_node("Mul", ["unscaled", "factor"], ["logits"]),
            ]
        )

    return edit


def cap_logits(model):
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "uncapped"
    model.graph.node.extend(
        [
            constant("cap", np.float32(3)),
            helper.make_node("Tanh", ["uncapped"], ["squashed"]),
            helper.make_node("Mul", ["squashed", "cap"], ["logits"]),
        ]
    )


@pytest.mark.parametrize("export", ["llama-genai-pruned", "qwen3-genai"])
def test_a_genai_build_runs_paged_with_the_logprobs_of_transformers(tmp_path, export):
    runner = open_export(export_folder(export, tmp_path / export))
    assert runner.info.name == "paged"
    assert logprob_error(runner, export) < 0.02


def test_a_4_bit_build_keeps_its_weights(tmp_path):
    folder = export_folder("llama-genai-int4", tmp_path / "model")
    runner = open_export(folder, kv_cache_dtype="float32")
    assert runner.info.name == "paged"
    assert rounding_noise(folder, SEQUENCES[0], run_together(runner, SEQUENCES)[0]) < 1.25


@pytest.mark.parametrize(
    "edit",
    [
        with_attributes(local_window_size=25),
        with_attributes(softcap=1.5, scale=0.4),
        with_attributes(rotary_interleaved=1),
        with_attributes(do_rotary=0),
        cap_logits,
    ],
)
def test_each_form_of_attention_keeps_its_meaning(tmp_path, edit):
    folder = export_folder("qwen3-genai", tmp_path / "model", edit)
    runner = open_export(folder, kv_cache_dtype="float32")
    expected = genai_logits(folder, SEQUENCES[0])
    assert runner.info.name == "paged"
    assert np.abs(expected - genai_logits(EXPORTS / "qwen3-genai", SEQUENCES[0])).max() > 0.05
    np.testing.assert_allclose(run_together(runner, SEQUENCES)[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_attributes(smooth_softmax=1), "sets smooth_softmax, which is not understood"),
        (add_head_sinks, "has the input 'sinks', which is not understood"),
        (scale_logits_by("attention_mask"), "uses 'attention_mask' outside its attention nodes"),
        (scale_logits_by("input_ids"), "gives different logits"),
    ],
)
def test_a_graph_that_cannot_be_rewritten_says_why_and_runs_as_it_is(
    tmp_path, caplog, edit, reason
):
    runner = open_export(folder := export_folder("qwen3-genai", tmp_path / "model", edit))
    assert runner.info.name == "stock"
    assert "runs on the slower stock runner" in caplog.text
    assert reason in caplog.text
    logits = run_together(runner, [[3, 4]])[0]
    np.testing.assert_allclose(logits, genai_logits(folder, [3, 4]), atol=1e-4)


def test_a_fault_smaller_than_the_noise_of_8_bit_activations_is_caught(tmp_path, caplog):
    one_percent = scale_logits_by("input_ids", power=0.004)
    runner = open_export(export_folder("llama-genai-int4", tmp_path / "model", one_percent))
    assert runner.info.name == "stock"
    assert "gives different logits" in caplog.text
