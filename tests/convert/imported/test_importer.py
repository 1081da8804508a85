import json
import shutil

import onnx
import pytest
from onnx import helper

from despina.convert import SourceSettings, prepare, write_repository
from despina.errors import SetupError
from despina.runners import open_runner
from despina.settings import DecoderSettings
from tests.support.exports import (
    EXPORTS,
    TOKENIZER,
    export_folder,
    logprob_error,
    open_export,
    rename,
)
from tests.support.hub import MODEL


def imported(folder, **settings):
    return prepare(str(folder), SourceSettings(**settings))


def stored_export(prepared):
    return prepared.manifest.graph_path(prepared.folder).with_name("original.onnx").read_bytes()


def edit_genai_config(folder, edit):
    config = json.loads((folder / "genai_config.json").read_text())
    edit(config)
    (folder / "genai_config.json").write_text(json.dumps(config))


def move_data_out(folder, location="model.onnx_data"):
    model = onnx.load(folder / "model.onnx")
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)


def test_a_file_is_served_unchanged_whatever_it_is_called(tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model")
    graph = (folder / "model.onnx").rename(folder / "decoder_model.onnx")
    prepared = imported(folder)
    assert stored_export(prepared) == graph.read_bytes()
    assert (prepared.manifest.quantization, prepared.manifest.context_length) == ("none", 256)
    assert open_export(folder, runner="stock").info.kv_cache_dtype == "float32"


def test_one_of_several_files_is_picked_by_name(tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model")
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/a.onnx")
    shutil.copy(EXPORTS / "llama-no-cache/model.onnx", folder / "onnx/b.onnx")
    with pytest.raises(SetupError, match=r"Pick one with --onnx-file: onnx/a.onnx, onnx/b.onnx"):
        imported(folder)
    with pytest.raises(SetupError, match=r"no single file 'c.onnx'"):
        imported(folder, onnx_file="c.onnx")
    for choice in ("onnx/b.onnx", "b.onnx"):
        assert (
            stored_export(imported(folder, onnx_file=choice))
            == (folder / "onnx/b.onnx").read_bytes()
        )


@pytest.mark.parametrize("export", ["llama-with-past", "qwen3-genai"])
def test_external_data_behind_a_hub_caches_links_loads(tmp_path, export):
    folder = export_folder(export, tmp_path / "snapshot")
    if export == "llama-with-past":
        move_data_out(folder)
    for number, path in enumerate(list(folder.iterdir())):
        blob = tmp_path / "blobs" / str(number) / "content"
        blob.parent.mkdir(parents=True)
        path.symlink_to(path.rename(blob))
    assert logprob_error(open_export(folder), export) < 0.02


def test_a_written_repository_needs_nothing_from_its_source(tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model")
    move_data_out(folder)
    written = write_repository(str(folder), SourceSettings(), tmp_path / "out")
    shutil.rmtree(folder)
    for name in ("paged", "stock"):
        settings = DecoderSettings(threads=1, runner=name, kv_cache_dtype="float32")
        assert (
            logprob_error(open_runner(written.folder, written.manifest, settings), "llama") < 1e-3
        )


def test_only_the_structure_in_a_genai_config_is_used(tmp_path):
    def rename_tensors(model):
        rename(model, "input_ids", "tokens")
        for layer in range(2):
            rename(model, f"past_key_values.{layer}.key", f"k{layer}_in")
            rename(model, f"present.{layer}.key", f"k{layer}_out")

    def edit(config):
        decoder = config["model"]["decoder"]
        decoder["inputs"] |= {"input_ids": "tokens", "past_key_names": "k%d_in"}
        decoder["outputs"]["present_key_names"] = "k%d_out"
        decoder["session_options"]["custom_ops_library"] = "missing.so"
        config["model"]["context_length"] = 131_072
        config["search"] |= {"top_k": 1, "max_length": 131_072}

    folder = export_folder("qwen3-genai", tmp_path / "model", rename_tensors)
    edit_genai_config(folder, edit)
    manifest = imported(folder).manifest
    assert (manifest.runner, manifest.generation_config) == ("paged", {})
    for runner in (open_export(folder), open_export(folder, runner="stock")):
        assert runner.kv.layout.budget_bytes <= 2**21
        assert logprob_error(runner, "qwen3-genai") < 0.02


def test_a_bare_graph_takes_its_sizes_from_beside_its_tokenizer(tmp_path):
    shutil.copytree(
        EXPORTS / "qwen3-genai", tmp_path / "bare", ignore=lambda *_: ["genai_config.json"]
    )
    with pytest.raises(SetupError, match=r"does not declare its head size.*config\.json"):
        imported(tmp_path / "bare", tokenizer=str(TOKENIZER))
    home = export_folder("llama-no-cache", tmp_path / "home")
    assert imported(tmp_path / "bare", tokenizer=str(home)).manifest.context_length == 256


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("past_key_values.0.recurrent_state", ["batch", 2, 16, 16]),
        ("past_conv.0", ["batch", 32, 3]),
        ("past_key_values.7.key", ["batch_x_heads", 16, "past"]),
        ("pixel_values", ["batch", 3, 224, 224]),
    ],
)
def test_an_input_that_we_cannot_supply_is_refused_by_name(tmp_path, name, shape):
    def add_input(model):
        model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    with pytest.raises(SetupError, match=f"cannot supply: '{name}'"):
        imported(export_folder("llama-with-past", tmp_path / "model", add_input))


def without_logits(model):
    rename(model, "logits", "last_hidden_state")


def with_fixed_length(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 128


def with_unknown_operator(model):
    model.graph.node[-1].op_type = "OnlyOnGpus"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_logits, "its outputs are 'last_hidden_state'"),
        (with_fixed_length, r"'input_ids' with the shape \[-1, 128\]"),
        (with_unknown_operator, "OnlyOnGpus"),
    ],
)
def test_a_graph_that_cannot_generate_is_refused(tmp_path, edit, message):
    with pytest.raises(SetupError, match=message):
        imported(export_folder("llama-no-cache", tmp_path / "model", edit))


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
@pytest.mark.parametrize("size", [0, 5000])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, size):
    folder = export_folder("qwen3-genai", tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:size])
    with pytest.raises(SetupError, match=f"{name} is damaged or cut short"):
        imported(folder)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent.data", "does not have"),
        ("../model.onnx.data", "outside its folder"),
        ("model.py", "taken for code"),
    ],
)
def test_weights_in_the_wrong_place_are_refused(tmp_path, location, message):
    def move(model):
        tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
        tensor.external_data[0].value = location

    with pytest.raises(SetupError, match=message):
        imported(export_folder("qwen3-genai", tmp_path / "model", move))


@pytest.mark.parametrize(
    ("export", "quantization", "tolerance"),
    [
        ("llama-with-past", "int8", 0.15),
        ("llama-with-past", "int4", 1.5),
        ("llama-merged", "int8", 0.15),
        ("llama-float16", "int8", 0.15),
        ("gpt2-with-past", "int8", 0.15),
        ("qwen3-genai", "int8", 0.15),
    ],
)
def test_weights_are_quantised_on_request(tmp_path, export, quantization, tolerance):
    folder = export_folder(export, tmp_path / export)
    manifest = imported(folder, quantization=quantization).manifest
    assert (manifest.quantization, manifest.runner) == (quantization, "paged")
    for runner in ("paged", "stock"):
        error = logprob_error(open_export(folder, quantization, runner=runner), export)
        assert 1e-3 < error < tolerance


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_quantised_file_is_not_quantised_again(tmp_path, quantization):
    folder = export_folder("llama-genai-int4", tmp_path / "model")
    with pytest.raises(SetupError, match="is already int4"):
        imported(folder, quantization=quantization)


def test_only_the_chosen_graph_of_a_hub_repository_is_downloaded(hub, tmp_path):
    folder = export_folder("llama-with-past", tmp_path / "model")
    move_data_out(folder)
    graph = {f"onnx/{path.name}": path.read_bytes() for path in folder.glob("model.onnx*")}
    hub.publish(TOKENIZER, **graph, **{"onnx/model_q4.onnx": b"not needed"})
    assert logprob_error(open_export(MODEL, kv_cache_dtype="float32"), "llama") < 1e-3
    assert "onnx/model.onnx_data" in hub.downloads
    assert "onnx/model_q4.onnx" not in hub.downloads
