import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare, write_repository
from despina.errors import SetupError
from despina.media.tower import TowerRunner
from despina.models.readers.weights import TOWERS
from despina.settings import DecoderSettings
from tests.support.pictures import noise

TILE = np.asarray(noise(32, 32))


def encode(prepared, threads=1):
    folder = prepared.repository / prepared.vision_model / "1"
    return TowerRunner(folder, DecoderSettings(threads=threads)).encode({"pixels": TILE})


def test_the_quantised_encoder_stays_close_whatever_its_threads(vision_model):
    exact = encode(prepare(str(vision_model), SourceSettings(quantization="none")))
    quantised = prepare(str(vision_model), SourceSettings())
    assert 0 < np.linalg.norm(encode(quantised) - exact) / np.linalg.norm(exact) < 0.02
    np.testing.assert_array_equal(encode(quantised, threads=2), encode(quantised))


def test_int4_leaves_the_encoder_at_eight_bits(vision_model):
    int4, int8 = (SourceSettings(quantization=name) for name in ("int4", "int8"))
    embeds = [encode(prepare(str(vision_model), settings)) for settings in (int4, int8)]
    np.testing.assert_array_equal(*embeds)


def test_a_written_repository_carries_the_vision_model(vision_model, tmp_path):
    original = prepare(str(vision_model), SourceSettings())
    write_repository(str(vision_model), SourceSettings(), tmp_path, "eye", DecoderSettings())
    assert sorted(each.name for each in tmp_path.iterdir()) == ["eye", "eye_logits", "eye_vision"]
    np.testing.assert_array_equal(
        encode(prepare(str(tmp_path), SourceSettings())), encode(original)
    )
    shutil.rmtree(tmp_path / "eye_vision")
    with pytest.raises(SetupError, match=r"needs .*eye_vision"):
        prepare(str(tmp_path), SourceSettings())


def changed(vision_model, tmp_path, file, change):
    path = shutil.copytree(vision_model, tmp_path / "changed") / file
    config = json.loads(path.read_text())
    path.unlink()
    for name, value in (change or {}).items():
        config[name] = config[name] | value if isinstance(value, dict) else value
        path.write_text(json.dumps(config))
    return str(path.parent)


def test_a_text_model_that_we_would_misread_is_refused(vision_model, tmp_path):
    change = {"text_config": {"model_type": "mamba"}}
    with pytest.raises(SetupError, match="mamba"):
        prepare(changed(vision_model, tmp_path, "config.json", change), SourceSettings())


@pytest.mark.parametrize(
    ("file", "change", "says"),
    [
        ("config.json", {"scale_factor": 3}, "scale_factor must divide"),
        ("config.json", {"vision_config": {"hidden_act": "relu"}}, "vision_config.hidden_act"),
        ("config.json", {"vision_config": {"num_hidden_layers": 1}}, "has no place"),
        ("config.json", {"vision_config": {"intermediate_size": 64}}, "calls for [64, 64]"),
        ("config.json", {"image_token_id": 100}, "not a special token"),
        ("preprocessor_config.json", {"do_rescale": False}, "do_rescale"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 64}}, "must equal"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
def test_a_tower_that_we_would_misread_is_left_out(
    vision_model, tmp_path, caplog, file, change, says
):
    manifest = prepare(changed(vision_model, tmp_path, file, change), SourceSettings()).manifest
    assert (manifest.vision, manifest.skipped_towers) == (None, ["vision"])
    assert says in caplog.text


def test_a_checkpoint_that_has_lost_its_tower_is_served_as_text(vision_model, tmp_path):
    file = shutil.copytree(vision_model, tmp_path / "tuned") / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if not TOWERS.match(k)}, file)
    assert prepare(str(file.parent), SourceSettings()).manifest.vision is None
