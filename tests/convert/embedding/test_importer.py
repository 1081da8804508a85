import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from despina.convert import SourceSettings, prepare, prepare_decoder, write_repository
from despina.embedding.host import EncoderHost
from despina.errors import SetupError
from despina.formats.embedding import EncoderFormat
from despina.settings import DecoderSettings
from tests.support.encoder_cases import modules
from tests.support.encoders import (
    MINILM,
    REFERENCE,
    TABLE,
    cosine,
    tiny_encoder,
    token_vectors,
    unit,
)

POOLED = {
    "outputs": "float[batch, length, 8] token_embeddings, float[batch, 8] sentence_embedding",
    "body": "token_embeddings = Identity(looked_up)\n first = Constant<value_int = 1>()\n"
    "sentence_embedding = Gather<axis = 1>(looked_up, first)",
}


def form_of(folder):
    return EncoderFormat.read(prepare(str(folder), SourceSettings()).encoder_folder)


def embed(model, texts, source=None, **settings):
    prepared = prepare(str(model), source or SourceSettings())
    encoder = EncoderHost(prepared.encoder_folder, DecoderSettings(threads=1, **settings))
    texts = np.array([[text.encode()] for text in texts], object)
    return encoder.submit({"text_input": texts}).result()["embedding"]


def test_without_files_that_say_otherwise_it_is_the_normalised_mean(tmp_path):
    [vector] = embed(tiny_encoder(tmp_path), ["red blue"])
    assert vector == pytest.approx(unit(token_vectors("red blue").mean(axis=0)), abs=1e-6)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
def test_an_export_without_its_head_embeds_whatever_its_config_names(tmp_path, head):
    files = {"config.json": {"model_type": "bert", "architectures": [f"BertFor{head}"]}}
    [vector] = embed(tiny_encoder(tmp_path, files), ["red blue"])
    assert vector == pytest.approx(unit(token_vectors("red blue").mean(axis=0)), abs=1e-6)


def test_older_files_give_pooling_case_length_and_no_normalising(tmp_path):
    files = {
        "modules.json": modules("Transformer", "Pooling"),
        "1_Pooling/config.json": {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": True},
        "config_sentence_transformers.json": {"truncate_dim": 12},
    }
    folder = tiny_encoder(tmp_path, files)
    (folder / "model.safetensors").touch()  # Its config.json does not describe a checkpoint.
    tokens = token_vectors("red blue")
    assert embed(folder, ["Red blue"])[0] == pytest.approx([*tokens[0], *tokens.max(axis=0)[:4]])
    assert form_of(folder).context_length == 6


def test_pooler_config_overrides_the_files(tmp_path):
    files = {"1_Pooling/config.json": {"pooling_mode": "cls"}}
    pooler = '{"seq_pooling_type": "max", "use_activation": false, "dimensions": 3}'
    [vector] = embed(tiny_encoder(tmp_path, files), ["red blue"], pooler_config=pooler)
    assert vector == pytest.approx(token_vectors("red blue").max(axis=0)[:3])


def test_a_graph_that_pools_is_trusted_over_the_default(tmp_path):
    folder = tiny_encoder(tmp_path, **POOLED)
    assert embed(folder, ["blue red"])[0] == pytest.approx(unit(token_vectors("blue")[1]), abs=1e-6)
    with pytest.raises(SetupError, match="does its own pooling"):
        embed(folder, ["red"], pooler_config={"pooling_type": "MEAN"})


def test_a_graph_whose_rows_affect_each_other_runs_them_alone(tmp_path):
    body = "total = ReduceSumSquare(looked_up)\n last_hidden_state = Add(looked_up, total)"
    folder = tiny_encoder(tmp_path, body=body)
    assert (embed(folder, ["red", "blue", "red blue"])[0] == embed(folder, ["red"])[0]).all()


def test_roberta_has_two_positions_fewer_than_its_table(tmp_path):
    files = {
        "config.json": {"model_type": "xlm-roberta", "max_position_embeddings": 514},
        "tokenizer_config.json": {"model_max_length": 10**30},
    }
    assert form_of(tiny_encoder(tmp_path, files)).context_length == 512


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"files": {"modules.json": modules("Transformer", "Pooling", "Normalize", "Dense")}},
            "the module 'sentence_transformers.models.Dense', which Despina does not implement",
        ),
        ({"files": {"modules.json": [{"type": "custom_st.Transformer"}]}}, "custom_st.Transformer"),
        ({"files": {"modules.json": modules("Transformer")}}, "no Pooling module"),
        ({"files": {"modules.json": modules("Transformer", "Pooling")}}, "1_Pooling/config.json"),
        ({"files": {"modules.json": {"type": 1}}}, "not a list of modules"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode": "median"}}}, "mode 'median'"),
        ({"files": {"sentence_bert_config.json": {"max_seq_length": "long"}}}, "max_seq_length"),
        ({"inputs": "int64[batch, length] input_ids, float[batch] task"}, "the input 'task'"),
        ({"inputs": "int64[1, 128] input_ids"}, "dynamic axes"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        form_of(tiny_encoder(tmp_path, **changes))


def test_it_cannot_be_a_draft_model(tmp_path):
    with pytest.raises(SetupError, match="is an embedding model"):
        prepare_decoder(str(tiny_encoder(tmp_path)), SourceSettings())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seqs": 2}, "--max-num-seqs means nothing for words, which is an embedding"),
        ({"pooler_config": {"dimensions": 9}}, "vectors have 8"),
    ],
)
def test_convert_refuses_settings_that_it_cannot_honour(tmp_path, settings, message):
    folder, out = tiny_encoder(tmp_path / "words"), tmp_path / "out"
    with pytest.raises(SetupError, match=message):
        write_repository(str(folder), SourceSettings(), out, None, DecoderSettings(**settings))
    assert not list(out.iterdir())


def test_a_written_repository_stands_alone_in_format_1(tmp_path):
    folder, out = tiny_encoder(tmp_path / "source"), tmp_path / "out"
    for _ in range(2):
        write_repository(str(folder), SourceSettings(), out, "team/words")
    shutil.rmtree(folder)
    assert embed(out, ["red"])[0] == pytest.approx(unit(token_vectors("red").mean(0)), abs=1e-6)
    # These are the stored format. A change here must keep opening what they describe.
    assert json.loads((out / "team_words/1/despina.json").read_text()) == {
        "format_version": 1,
        "kind": "embedder",
        "task": "embed",
        "model_id": "team/words",
    }
    assert json.loads((out / "team_words_encoder/1/encoder.json").read_text()) == {
        "quantization": "none",
        "context_length": 16,
        "prefix": "",
        "lowercases": False,
        "model_type": "bert",
        "can_batch": True,
        "inputs": {"input_ids": "int64", "attention_mask": "int64"},
        "output": "last_hidden_state",
        "width": 8,
        "pooling": ["MEAN"],
        "dimensions": None,
        "normalize": True,
    }


@pytest.mark.parametrize(("activation", "is_packed"), [("gelu", True), ("silu", False)])
def test_int8_packs_an_export_only_if_it_is_what_its_config_says(tmp_path, activation, is_packed):
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (tmp_path / Path(name).name).symlink_to(hf_hub_download(MINILM, name))
    config = json.loads(Path(hf_hub_download(MINILM, "config.json")).read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_act": activation}))
    int8, cases = SourceSettings(quantization="int8"), REFERENCE["cases"]
    vectors = embed(tmp_path, [case["text"] for case in cases], int8)
    assert min(map(cosine, vectors, [case["vector"] for case in cases])) > 0.999
    assert EncoderFormat.read(prepare(str(tmp_path), int8).encoder_folder).is_packed == is_packed


def test_a_dense_module_follows_an_export_too(tmp_path):
    files = {
        "modules.json": modules("Transformer", "Pooling", "Dense"),
        "1_Pooling/config.json": {"pooling_mode": "max"},
        "2_Dense/config.json": {"in_features": 8, "out_features": 3, "bias": False},
    }
    folder, weight = tiny_encoder(tmp_path, files), TABLE[:3] / 8
    with pytest.raises(SetupError, match="pickled weights"):
        form_of(folder)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    expected = np.tanh(weight @ token_vectors("red").max(axis=0))
    assert embed(folder, ["red"])[0] == pytest.approx(expected, abs=1e-6)
