"""Optimum's exports on the paged runner, against what Transformers gave for the same weights."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from tests.support.exports import (
    constant,
    export_folder,
    logprob_error,
    open_export,
    prepend,
    rename,
    without_config,
)

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1] * 8,
    "long_factor": [4] * 8,
    "attention_factor": 1,
}


def manifest_of(folder, **settings):
    return prepare(str(folder), SourceSettings(**settings)).manifest


def edit_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return folder


@pytest.mark.parametrize(
    ("export", "tolerance"),
    [
        ("llama-with-past", 1e-3),
        ("llama-no-cache", 1e-3),
        ("llama-merged", 1e-3),
        ("llama-float16", 0.02),
        ("gpt2-with-past", 1e-3),
    ],
)
def test_an_export_runs_on_the_paged_runner(tmp_path, export, tolerance):
    runner = open_export(export_folder(export, tmp_path / "model"), kv_cache_dtype="float32")
    assert runner.info.name == "paged"
    assert logprob_error(runner, export) < tolerance


def test_its_data_may_be_in_a_file_with_the_name_that_ours_usually_has(tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model")
    model = onnx.load(folder / "model.onnx")
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    before = (folder / "model.onnx.data").read_bytes()
    for name in ("paged", "stock"):
        assert (
            logprob_error(open_export(folder, runner=name, kv_cache_dtype="float32"), "llama")
            < 1e-3
        )
    assert (folder / "model.onnx.data").read_bytes() == before


def test_the_config_may_be_beside_the_tokenizer(tmp_path):
    bare = without_config(export_folder("llama-with-past", tmp_path / "bare"))
    home = export_folder("llama-no-cache", tmp_path / "home")
    assert manifest_of(bare, tokenizer=str(home)).runner == "paged"


def ban_one_token(model):
    rename(model, "logits", "unbiased")
    model.graph.output[0].name = "logits"
    bias = np.zeros(264, np.float32)
    bias[200] = -1
    model.graph.node.extend(
        [constant("ban", bias), helper.make_node("Add", ["unbiased", "ban"], ["logits"])]
    )


def forget_the_node_names(model):
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"


@pytest.mark.parametrize(
    ("edit", "config", "reason"),
    [
        (ban_one_token, {}, "its logits differ"),
        (forget_the_node_names, {}, "q_proj.weight is missing"),
        (None, {"rope_theta": 12345.0}, "its logits differ"),
        (None, {"num_hidden_layers": 1}, "has no place"),
        (None, {"model_type": "falcon"}, "unsupported architecture 'falcon'"),
    ],
)
def test_any_other_graph_runs_as_it_is_and_says_why(tmp_path, caplog, edit, config, reason):
    folder = edit_config(export_folder("llama-with-past", tmp_path / "model", edit), **config)
    runner = open_export(folder)
    assert runner.info.name == "stock"
    assert "slower stock runner" in caplog.text
    assert reason in caplog.text
    assert edit is ban_one_token or logprob_error(runner, "llama") < 1e-3


def with_longrope(folder):
    return edit_config(folder, rope_scaling=LONGROPE, original_max_position_embeddings=64)


def switch_rope_past_64(model):
    """As LongRoPE does. Dividing the positions by 4 is dividing the frequencies."""
    for node in model.graph.node:
        node.input[:] = ["scaled" if name == "position_ids" else name for name in node.input]
    prepend(
        model,
        *(
            constant(name, value)
            for name, value in [
                ("last_short", 63),
                ("long", np.float32(0.25)),
                ("short", np.float32(1)),
            ]
        ),
        helper.make_node("ReduceMax", ["position_ids"], ["last"], keepdims=0),
        helper.make_node("Greater", ["last", "last_short"], ["is_long"]),
        helper.make_node("Where", ["is_long", "long", "short"], ["factor"]),
        helper.make_node("Cast", ["position_ids"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["floats", "factor"], ["scaled"]),
    )
    del model.graph.value_info[:]


@pytest.mark.parametrize(("edit", "longest"), [(switch_rope_past_64, 256), (None, None)])
def test_long_factors_are_offered_only_if_the_export_has_them(tmp_path, edit, longest):
    manifest = manifest_of(
        with_longrope(export_folder("llama-with-past", tmp_path / "model", edit))
    )
    assert (manifest.runner, manifest.context_length) == ("paged", 64)
    assert manifest.long_context_length == longest


def test_the_stock_runner_stops_where_a_graph_switches_its_rope(tmp_path, caplog):
    folder = export_folder("llama-with-past", tmp_path / "model", switch_rope_past_64)
    manifest = manifest_of(folder)
    assert (manifest.runner, manifest.context_length) == ("stock", 63)
    assert "changes its rope after 63 tokens" in caplog.text


def test_the_stock_runner_stops_where_the_config_switches_the_rope(tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model", forget_the_node_names)
    manifest = manifest_of(with_longrope(folder))
    assert (manifest.runner, manifest.context_length) == ("stock", 64)


def test_the_stock_runner_is_refused_the_long_factors(tmp_path):
    folder = with_longrope(
        export_folder("llama-with-past", tmp_path / "model", switch_rope_past_64)
    )
    with pytest.raises(SetupError, match="only the paged runner"):
        open_export(folder, runner="stock", max_model_len=65)
