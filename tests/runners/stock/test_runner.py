import numpy as np
import onnx
import pytest
from onnx import helper

from despina.errors import SetupError
from despina.protocol.step import Span, StepPlan
from despina.runners.stock.local import LocalGraph
from tests.support.exports import (
    constant,
    export_folder,
    logprob_error,
    open_export,
    prepend,
    rounding_noise,
    run_together,
    take_logits_to_keep,
    without_config,
)


@pytest.fixture
def stock(tmp_path):
    def open_stock(export, edit=None, **settings):
        folder = export_folder(export, tmp_path / export, edit)
        return open_export(folder, runner="stock", **settings)

    return open_stock


@pytest.fixture
def feeds(monkeypatch):
    """What ONNX Runtime was given in each run."""
    seen, run = [], LocalGraph.run
    monkeypatch.setattr(LocalGraph, "run", lambda self, f, o: seen.append(f) or run(self, f, o))
    return seen


def prefill(runner, lengths):
    """Returns the decode step that follows."""
    runner.run(StepPlan([Span([7] * n, 0, [[i]], 0) for i, n in enumerate(lengths)]))
    return StepPlan([Span([9], n, [[i]], 1) for i, n in enumerate(lengths)])


def drop_position_ids(model):
    """As in older exports, which count positions from the length of the past."""
    model.graph.input.remove(next(v for v in model.graph.input if v.name == "position_ids"))
    prepend(
        model,
        constant("two", 2),
        constant("one", 1),
        constant("front", [0]),
        helper.make_node("Shape", ["past_key_values.0.key"], ["past_shape"]),
        helper.make_node("Gather", ["past_shape", "two"], ["first"]),
        helper.make_node("Shape", ["attention_mask"], ["mask_shape"]),
        helper.make_node("Gather", ["mask_shape", "one"], ["end"]),
        helper.make_node("Range", ["first", "end", "one"], ["counted"]),
        helper.make_node("Unsqueeze", ["counted", "front"], ["position_ids"]),
    )


def extend_by_one_token_only(model):
    """As in older merged exports, whose second branch was traced with one token."""
    branches = {attribute.name: attribute.g for attribute in model.graph.node[0].attribute}
    later = branches["then_branch"]
    for node in later.node:
        node.input[:] = ["one_token" if name == "input_ids" else name for name in node.input]
    later.node.insert(0, helper.make_node("Reshape", ["input_ids", "column"], ["one_token"]))
    later.node.insert(0, constant("column", [0, 1]))


def fix_batch_at_one(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def fix_length_at_one(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1


@pytest.mark.parametrize(
    ("export", "edit"),
    [
        ("llama-no-cache", None),
        ("llama-no-cache", take_logits_to_keep),
        ("llama-with-past", None),
        ("llama-with-past", drop_position_ids),
        ("llama-with-past", take_logits_to_keep),
        ("llama-with-past", fix_batch_at_one),
        ("llama-with-past", fix_length_at_one),
        ("llama-merged", None),
        ("llama-merged", extend_by_one_token_only),
        ("llama-genai-pruned", None),
        ("qwen3-genai", None),
        ("gpt2-with-past", None),
    ],
)
def test_an_export_gives_the_logprobs_of_transformers(stock, export, edit):
    assert logprob_error(stock(export, edit), export) < 1e-3


def test_a_float16_graph_keeps_a_float16_cache_of_its_own_head_size(stock):
    runner = stock("llama-float16")
    assert runner.info.kv_cache_dtype == "float16"
    layers, kv_heads, head_size, token_id_bytes = 2, 2, 16, 4
    assert runner.kv.layout.block_bytes == 16 * (
        layers * 2 * kv_heads * head_size * 2 + token_id_bytes
    )
    assert logprob_error(runner, "llama-float16") < 0.02


def test_a_4_bit_build_gives_what_plain_onnx_runtime_does(stock, tmp_path):
    sequences = [list(range(40)), list(range(100, 109)), list(range(60, 82))]
    logits = run_together(stock("llama-genai-int4"), sequences)[0]
    assert rounding_noise(tmp_path / "llama-genai-int4", sequences[0], logits) < 1.25


def test_the_cache_can_be_float16_under_a_float32_graph(stock):
    runner = stock("llama-with-past", kv_cache_dtype="float16")
    assert runner.info.kv_cache_dtype == "float16"
    assert 1e-4 < logprob_error(runner, "llama-with-past") < 0.02


@pytest.mark.parametrize("export", ["llama-with-past", "llama-merged", "qwen3-genai"])
def test_sequences_of_different_lengths_decode_in_one_run(stock, feeds, export):
    runner = stock(export)
    step = prefill(runner, [3, 9, 5])
    feeds.clear()
    runner.run(step)
    assert [feed["input_ids"].shape for feed in feeds] == [(3, 1)]


def test_a_graph_without_position_ids_is_batched_only_without_padding(stock, feeds):
    runner = stock("llama-with-past", drop_position_ids)
    step = prefill(runner, [3, 9, 3])
    feeds.clear()
    runner.run(step)
    assert [feed["attention_mask"].tolist() for feed in feeds] == [[[1] * 10], [[1] * 4] * 2]


def test_a_graph_without_a_cache_runs_only_when_logits_are_wanted(stock, feeds, caplog):
    runner = stock("llama-no-cache")
    assert "computed again for every token" in caplog.text
    assert "leave out --runner" in caplog.text
    runner.run(StepPlan([Span([1], 0, [[0]], 1)]))
    feeds.clear()
    assert runner.run(StepPlan([Span([5, 6, 7], 0, [[3]], 0)])).logits.shape == (0, 264)
    runner.run(StepPlan([Span([8], 3, [[3]], 1)]))
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[5, 6, 7, 8]]]


def test_a_graph_that_only_runs_without_a_cache_says_how_to_get_one(tmp_path, caplog):
    open_export(without_config(export_folder("llama-no-cache", tmp_path / "model")))
    assert "text-generation-with-past" in caplog.text


@pytest.mark.parametrize("export", ["llama-no-cache", "llama-with-past", "qwen3-genai"])
def test_a_block_copied_over_the_last_sequence_replaces_it(stock, export):
    runner = stock(export)
    runner.run(StepPlan([Span([1, 2, 3], 0, [[0]], 0), Span([4, 5, 6], 0, [[1]], 0)]))
    runner.kv.copy_block(0, 0, 1)
    copied = runner.run(StepPlan([Span([9], 3, [[1]], 1)])).logits
    whole = runner.run(StepPlan([Span([1, 2, 3, 9], 0, [[2]], 1)])).logits
    np.testing.assert_allclose(copied, whole, atol=1e-4)


def test_a_step_can_be_run_again(stock):
    runner = stock("llama-with-past")
    step = prefill(runner, [3, 9])
    np.testing.assert_array_equal(runner.run(step).logits, runner.run(step).logits)


def test_hidden_states_are_given_where_the_graph_has_them(stock):
    def add_hidden_states(model):
        head = next(node for node in model.graph.node if "logits" in node.output)
        model.graph.node.append(helper.make_node("Identity", head.input[:1], ["hidden_states"]))
        model.graph.output.append(
            helper.make_tensor_value_info("hidden_states", onnx.TensorProto.FLOAT, ["b", "s", 32])
        )

    runner = stock("qwen3-genai", add_hidden_states)
    result = runner.run(StepPlan([Span([1, 2, 3], 0, [[0]], 2)], wants_hidden_states=True))
    assert runner.info.hidden_size == 32
    assert result.hidden_states.shape == (2, 32)


@pytest.mark.parametrize(
    ("export", "settings", "message"),
    [
        ("llama-with-past", {"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8 cannot be used"),
        ("llama-no-cache", {"kv_cache_dtype": "float16"}, "has no float cache"),
        ("llama-with-past", {"lora_modules": {"a": "b"}}, "cannot apply --lora-modules"),
        ("llama-with-past", {"runner": "paged"}, "cannot use --runner paged"),
        ("llama-with-past", {"runner": "bls"}, "inside Triton"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, export, settings, message):
    with pytest.raises(SetupError, match=message):
        open_export(without_config(export_folder(export, tmp_path / export)), **settings)


def test_a_checkpoint_is_refused_with_the_runners_that_it_can_use(tiny_model):
    with pytest.raises(SetupError, match="Use --runner auto, paged or bls"):
        open_export(tiny_model, runner="stock")
