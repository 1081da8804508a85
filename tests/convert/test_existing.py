import shutil

import pytest
from tokenizers import Tokenizer

from despina.convert import SourceSettings, prepare
from despina.convert.existing import add_decoder
from despina.convert.templates import read_config
from despina.errors import SetupError
from despina.runners import open_runner
from despina.runners.stock.signature import Signature
from despina.settings import DecoderSettings
from tests.support.exports import EXPORTS, TOKENIZER, completions, export_folder, logprob_error
from tests.support.server import Server, run_despina
from tests.support.user_repository import add_python_model, contents, onnx_repository


@pytest.fixture
def models(tmp_path):
    return onnx_repository(tmp_path / "models")


@pytest.fixture
def tokenizer_home(tmp_path):
    """Like the hub repository that a model was exported from, it has a config.json too."""
    return export_folder("llama-no-cache", tmp_path / "home")


def settings(**options):
    return SourceSettings(**{"tokenizer": str(TOKENIZER)} | options)


def runner_of(prepared):
    return open_runner(prepared.folder, prepared.manifest, DecoderSettings(threads=1))


def assert_answers_as_transformers(server):
    case = completions("llama")[1]
    status, reply = server.post(
        "/v1/completions", prompt=case["prompt"], max_tokens=12, temperature=0
    )
    tokenizer = Tokenizer.from_file(TOKENIZER / "tokenizer.json").compile()
    text = tokenizer.decode(case["output_ids"])
    assert status == 200, reply
    # The random model stops in the middle of a character, which is left out.
    assert reply["choices"][0]["text"] == text.removesuffix("\N{REPLACEMENT CHARACTER}")


def test_one_command_gets_text_from_a_repository_of_bare_onnx_files(models, tokenizer_home):
    before = contents(models)
    with Server(models, "--tokenizer", tokenizer_home, "--threads", 1) as server:
        assert_answers_as_transformers(server)
        cards = {card["id"]: card["runner"] for card in server.get("/v1/models")[1]["data"]}
        assert cards == {"models": "paged", "tinyllama_onnx": "paged"}
        assert (
            server.post("/v1/completions", model="tinyllama_onnx", prompt="a", max_tokens=1)[0]
            == 200
        )
        assert "on the paged runner" in server.log
        assert "int8 would be faster" in server.log
    assert contents(models) == before


def test_one_command_gets_text_from_a_model_of_another_backend(tmp_path):
    add_python_model(tmp_path / "models/llama", EXPORTS / "llama-no-cache/model.onnx")
    with Server(tmp_path / "models", "--tokenizer", TOKENIZER, "--threads", 1) as server:
        assert_answers_as_transformers(server)
        assert "computed again for every token" in server.log


def test_the_model_with_a_cache_is_preferred_unless_another_is_named(models):
    assert runner_of(prepare(str(models), settings())).info.kv_cache_dtype == "float32"
    for prepared in (
        prepare(str(models), settings(logits_model="tinyllama_onnx_nocache")),
        prepare(str(models / "tinyllama_onnx_nocache"), settings()),
    ):
        assert runner_of(prepared).info.kv_cache_dtype == "none"


def test_attach_adds_one_model_and_changes_nothing(models):
    before = contents(models)
    result = run_despina("attach", models, "--tokenizer", TOKENIZER, "--max-num-seqs", 3)
    assert result.returncode == 0, result.stderr
    decoder = models / "tinyllama_onnx_decoder"
    assert {p: c for p, c in contents(models).items() if decoder not in p.parents} == before
    # Triton completes a missing configuration with this limit.
    assert Signature.read(decoder / "1").max_batch_size == 4

    served = prepare(str(models), SourceSettings())
    assert served.model_id == "tinyllama_onnx_decoder"
    assert read_config(served.folder.parent).parameters["max_num_seqs"].string_value == "3"
    assert logprob_error(runner_of(served), "llama") < 1e-3


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_an_attached_decoder_holds_a_packed_graph(models, tokenizer_home, quantization):
    before = contents(models)
    source = settings(tokenizer=str(tokenizer_home), quantization=quantization)
    attached = add_decoder(models, source, None, DecoderSettings())
    assert {
        p: c for p, c in contents(models).items() if attached.folder.parent not in p.parents
    } == before
    assert not any(path.is_symlink() for path in attached.folder.iterdir())
    for prepared in (attached, prepare(str(models), SourceSettings())):
        runner = runner_of(prepared)
        assert (runner.info.name, prepared.quantization) == ("paged", quantization)
        assert logprob_error(runner, "llama") < (0.15 if quantization == "int8" else 0.02)


def test_attaching_by_bls_copies_no_graph(models, tokenizer_home):
    source = settings(tokenizer=str(tokenizer_home))
    attached = add_decoder(models, source, None, DecoderSettings(runner="bls"))
    assert attached.manifest.runner == "bls"
    assert not list(attached.folder.glob("*.onnx"))


def test_an_attached_genai_build_is_served_on_the_fast_path(tmp_path):
    version = export_folder("qwen3-genai", tmp_path / "models/qwen/1")
    add_decoder(version.parents[1], SourceSettings(), "chat", DecoderSettings())
    runner = runner_of(prepare(str(tmp_path / "models"), SourceSettings()))
    assert runner.info.name == "paged"
    assert logprob_error(runner, "qwen3") < 0.02


def test_the_file_that_triton_would_load_is_the_one_served(models):
    model = models / "tinyllama_onnx_nocache"
    (model / "2").mkdir()
    (model / "10").mkdir()
    shutil.copy(EXPORTS / "llama-with-past/model.onnx", model / "2/llm.onnx")
    (model / "config.pbtxt").write_text(
        'platform: "onnxruntime_onnx" default_model_filename: "llm.onnx"\n'
        "version_policy { specific { versions: [1, 2] } }"
    )
    assert runner_of(prepare(str(model), settings())).info.kv_cache_dtype == "float32"


def test_a_damaged_neighbour_is_passed_over(models, caplog):
    (models / "densenet_onnx/config.pbtxt").write_text("input [")
    assert runner_of(prepare(str(models), settings())).info.name == "stock"
    assert "Passing over densenet_onnx" in caplog.text


def test_two_equal_candidates_must_be_chosen_between(models):
    shutil.copytree(models / "tinyllama_onnx", models / "other")
    with pytest.raises(SetupError, match="Pick one with --logits-model: other, tinyllama_onnx"):
        prepare(str(models), settings())


@pytest.mark.parametrize(
    ("options", "model_id", "message"),
    [
        ({"tokenizer": None}, None, "has no tokenizer.json. Add --tokenizer"),
        ({"logits_model": "llama"}, None, "Its models are: densenet_onnx, tinyllama_onnx, "),
        ({"logits_model": "densenet_onnx"}, None, "cannot supply: 'data_0'"),
        ({"quantization": "int8"}, None, "--quantization cannot be applied"),
        ({}, "densenet_onnx", "already holds another model"),
    ],
)
def test_a_failed_attach_says_why_and_leaves_nothing(models, options, model_id, message):
    before = sorted(models.rglob("*"))
    with pytest.raises(SetupError, match=message):
        add_decoder(models, settings(**options), model_id, DecoderSettings())
    assert sorted(models.rglob("*")) == before
