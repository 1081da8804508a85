import json
import shutil

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare, write_repository
from despina.errors import SetupError
from despina.settings import DecoderSettings
from despina.media.tower import VisionTower
from tests.support.pictures import noise

TILE = np.asarray(noise(32, 32))


def encode(prepared, threads=1):
    folder = prepared.repository / prepared.vision_model / "1"
    return VisionTower(folder, DecoderSettings(threads=threads)).encode(TILE)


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
    with pytest.raises(SetupError, match="eye_vision beside it"):
        prepare(str(tmp_path), SourceSettings())


@pytest.mark.parametrize(
    ("file", "change", "says"),
    [
        ("config.json", {"scale_factor": 3}, "scale_factor must divide"),
        ("config.json", {"vision_config": {"hidden_act": "relu"}}, "vision_config.hidden_act"),
        ("config.json", {"vision_config": {"num_hidden_layers": 1}}, "has no place"),
        ("config.json", {"vision_config": {"intermediate_size": 64}}, r"calls for \[64, 64\]"),
        ("config.json", {"text_config": {"model_type": "mamba"}}, "mamba"),
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 64}}, "must equal"),
        ("preprocessor_config.json", None, "has no file 'preprocessor_config.json'"),
    ],
)
def test_a_checkpoint_that_we_would_misread_is_refused(vision_model, tmp_path, file, change, says):
    path = shutil.copytree(vision_model, tmp_path / "changed") / file
    config = json.loads(path.read_text())
    path.unlink()
    for name, value in (change or {}).items():
        config[name] = config[name] | value if isinstance(value, dict) else value
        path.write_text(json.dumps(config))
    with pytest.raises(SetupError, match=says):
        prepare(str(path.parent), SourceSettings())
