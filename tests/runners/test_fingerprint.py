from pathlib import Path

import pytest

from despina.convert import SourceSettings, prepare
from despina.runners.paged.fingerprint import Fingerprint, first_difference
from despina.settings import DecoderSettings
from tests.support.families import CASES, write_case
from tests.support.tiny import tiny_checkpoint

MODEL = "model, quantization or --hf-overrides"


def fingerprint(checkpoint, hf_overrides=None, context_length=512, **settings):
    model = prepare(str(checkpoint), SourceSettings(hf_overrides=hf_overrides or {}))
    graph = model.manifest.graph_path(model.folder)
    return Fingerprint.of(graph, DecoderSettings(**settings), context_length)


def difference(ours, theirs):
    found = first_difference(ours.parts, theirs.parts)
    assert (ours.hash_for(None) == theirs.hash_for(None)) == (found is None)
    return found


@pytest.mark.parametrize(
    "overrides",
    [
        {"sliding_window": 400},
        {"rope_theta": 10_001},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 1.5,
                "low_freq_factor": 1,
                "high_freq_factor": 2,
                "original_max_position_embeddings": 16384,
            }
        },
    ],
)
def test_an_override_that_matters_only_far_into_the_context_is_seen(tmp_path, overrides):
    folder = write_case(tmp_path, "mistral", CASES["mistral"].config() | {"rope_theta": 10_000})
    assert difference(fingerprint(folder), fingerprint(folder, overrides)) == MODEL


def test_other_weights_are_seen_and_another_folder_is_not(tmp_path):
    ours, copy, other = (
        fingerprint(tiny_checkpoint(tmp_path / name, seed=seed))
        for name, seed in [("ours", 0), ("copy", 0), ("other", 1)]
    )
    assert (difference(ours, copy), difference(ours, other)) == (None, MODEL)


def test_the_part_that_differs_is_named(tiny_model, monkeypatch):
    ours = fingerprint(tiny_model)
    assert difference(ours, fingerprint(tiny_model, kv_cache_dtype="float16", threads=2)) is None
    assert difference(ours, fingerprint(tiny_model, kv_cache_dtype="int8")) == "--kv-cache-dtype"
    assert difference(ours, fingerprint(tiny_model, block_size=32)) == "--block-size"
    monkeypatch.setenv("DESPINA_ISA", "portable")
    assert difference(ours, fingerprint(tiny_model)) == "kind of CPU"
    monkeypatch.setattr("despina.__version__", "0.0.1")
    assert difference(ours, fingerprint(tiny_model)) == "release of Despina"


def test_the_base_model_differs_only_with_the_projections_that_are_adapted(tiny_model):
    adapter = str(Path(__file__).parents[1] / "data/adapters/everywhere")
    ours = fingerprint(tiny_model, lora_modules={"a": adapter})
    assert difference(ours, fingerprint(tiny_model)) == "set of --lora-modules"
    more = fingerprint(tiny_model, lora_modules={"a": adapter, "b": adapter})
    assert difference(ours, more) is None
