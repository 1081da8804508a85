"""Conversion goes layer by layer: what calibration sees, what it holds, and how it resumes."""

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.models import progress
from despina.models.decoder import Decoder
from despina.models.quantization.calibration import read_text
from despina.runners.paged import session
from tests.support.families import write_case
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint

INT4 = SourceSettings(quantization="int4")


def graph_files(prepared):
    graph = prepared.manifest.graph_path(prepared.folder)
    return graph.read_bytes(), graph.with_name("model.onnx.data").read_bytes()


@pytest.mark.parametrize("name", ["gemma4", "qwen3_next"])
def test_calibration_sees_what_the_served_model_computes(name, tmp_path, monkeypatch):
    """The first shares keys and values between layers. The second has state and experts."""
    seen, save = [], Decoder._save

    def look_and_save(decoder, graph, hidden, logits):
        seen.extend([decoder, *graph.calibration.values(hidden.name)])
        save(decoder, graph, hidden, logits)

    monkeypatch.setattr(Decoder, "_save", look_and_save)
    prepared = prepare(str(write_case(tmp_path, name)), INT4)

    decoder, hidden = seen
    sizes = decoder.vocab_size, decoder.hidden_size, decoder.context_length
    last = read_text(prepared.folder / "tokenizer.json", *sizes).sequences[-1]
    served = Forward(prepared, threads=1, kv_cache_dtype="float32").run(last).hidden_states
    errors = np.linalg.norm(hidden[-len(last) :] - served, axis=1) / np.linalg.norm(served, axis=1)
    assert np.median(errors) < 0.05


def test_calibration_holds_no_more_weights_for_a_deeper_model(tmp_path, monkeypatch):
    fuse, held = session.fuse_matmuls, []

    def fuse_and_weigh(*arguments, **options):
        feeds = fuse(*arguments, **options)
        held.append(sum(each.nbytes for each in feeds.values()))
        return feeds

    def most_held(num_layers):
        held.clear()
        folder = tiny_checkpoint(tmp_path / str(num_layers), num_hidden_layers=num_layers)
        prepare(str(folder), INT4)
        return max(held)

    monkeypatch.setattr(session, "fuse_matmuls", fuse_and_weigh)
    assert most_held(4) == most_held(2) > 0


@pytest.fixture
def layers_written(monkeypatch):
    """Their indices. Ctrl-C comes when the third is written for the first time."""
    written, end_layer = [], progress.ResumableProgress.end_layer

    def end_or_interrupt(self, index, x):
        written.append(index)
        if len(written) == 3:
            raise KeyboardInterrupt
        end_layer(self, index, x)

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_NOTES", 0)
    monkeypatch.setattr(progress.ResumableProgress, "end_layer", end_or_interrupt)
    return written


@pytest.mark.parametrize(("name", "quantization"), [("gemma4", "int4"), ("lfm3", "int8")])
def test_an_interrupted_conversion_resumes_and_gives_the_same_bytes(
    name, quantization, tmp_path, layers_written, caplog
):
    caplog.set_level("INFO", "despina")
    settings, folder = SourceSettings(quantization=quantization), write_case(tmp_path / "a", name)
    with pytest.raises(KeyboardInterrupt):
        prepare(str(folder), settings)
    assert "Converted layer 2 of" in caplog.text

    resumed = prepare(str(folder), settings)

    assert layers_written[:4] == [0, 1, 2, 2]
    assert "Resuming after layer 2 of" in caplog.text
    assert not list(resumed.repository.rglob("layer.*"))
    unbroken = prepare(str(write_case(tmp_path / "b", name)), settings)
    assert graph_files(resumed) == graph_files(unbroken)


@pytest.mark.parametrize("change", ["new weights", "progress.json", "model.onnx.data"])
def test_unfinished_work_is_dropped_if_it_is_stale_or_cut_short(
    change, tmp_path, monkeypatch, layers_written
):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=3)
    with pytest.raises(KeyboardInterrupt):
        prepare(str(folder), SourceSettings())
    if change == "new weights":
        tiny_checkpoint(folder, num_hidden_layers=3, seed=1)
    else:
        [file] = tmp_path.glob(f"cache/**/{change}")
        file.write_bytes(file.read_bytes()[:100])

    prepare(str(folder), SourceSettings())

    assert layers_written == [0, 1, 2, 0, 1, 2]
