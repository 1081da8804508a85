import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.kernels.library import supported_instruction_sets
from despina.protocol.step import Span, StepPlan
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.settings import DecoderSettings
from tests.kernels.operators import normal
from tests.models.readers.test_gguf import EIGHT_BITS, distance, wide_llama
from tests.models.readers.test_gguf_rotations import rotated_file
from tests.support.families import write_case
from tests.support.tiny import tiny_checkpoint

FOLDER = Path(__file__).parent.parent / "data/adapters"
RECORDED = json.loads((FOLDER / "logits.json").read_text())
IDS = RECORDED["token_ids"]
BOTH = {name: str(FOLDER / name) for name in ("everywhere", "patterned")}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def load(checkpoint, adapters, quantization="none", model_id="tiny"):
    model = prepare(str(checkpoint), SourceSettings(quantization=quantization))
    settings = DecoderSettings(lora_modules=adapters, kv_cache_dtype="float32")
    return open_runner(
        model.folder, model.manifest.model_copy(update={"source_id": model_id}), settings
    )


def logits(runner, *adapters, num_outputs=None):
    spans = [
        Span(IDS, 0, [[2 * i, 2 * i + 1]], num_outputs or len(IDS), adapter)
        for i, adapter in enumerate(adapters)
    ]
    return np.split(runner.run(StepPlan(spans)).logits[:, :8], len(adapters))


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_adapters_share_a_batch_and_match_peft(tiny_model, monkeypatch, isa):
    monkeypatch.setenv("DESPINA_ISA", isa)
    runner = load(tiny_model, BOTH)
    assert runner.info.adapters == ("everywhere", "patterned")
    patterned, plain, everywhere = logits(runner, "patterned", None, "everywhere")
    np.testing.assert_allclose(patterned, RECORDED["patterned"], atol=1e-3)
    np.testing.assert_allclose(everywhere, RECORDED["everywhere"], atol=1e-3)
    np.testing.assert_allclose(plain, logits(load(tiny_model, {}), None)[0], atol=1e-4)
    assert min(np.abs(plain - adapted).max() for adapted in (patterned, everywhere)) > 0.05


def test_a_gpt2_adapter_matches_peft(tmp_path):
    runner = load(tiny_checkpoint(tmp_path, "gpt2"), {"gpt2": str(FOLDER / "gpt2")})
    np.testing.assert_allclose(logits(runner, "gpt2")[0], RECORDED["gpt2"], atol=1e-3)


def test_an_adapter_works_on_quantised_weights(tiny_model):
    adapted, plain = logits(load(tiny_model, BOTH, "int8"), "everywhere", None)
    expected = np.array(RECORDED["everywhere"])
    assert np.linalg.norm(adapted - expected) < np.linalg.norm(plain - expected) / 4


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_an_adapter_gives_the_same_bits_in_any_batch(tiny_model, quantization):
    runner = load(tiny_model, BOTH, quantization)
    choices = ["everywhere", None, "patterned", "everywhere"]
    for adapter, crowded in zip(choices, logits(runner, *choices, num_outputs=1), strict=True):
        np.testing.assert_array_equal(crowded, logits(runner, adapter)[0][-1:])
        decoded = runner.run(StepPlan([Span(IDS[-1:], len(IDS) - 1, [[0, 1]], 1, adapter)]))
        np.testing.assert_array_equal(crowded, decoded.logits[:, :8])


def adapt(checkpoint, folder, pattern):
    """Writes an adapter for the matrices that match. Returns the weights with it merged in."""
    weights, rng, factors = (
        load_file(checkpoint / "model.safetensors"),
        np.random.default_rng(0),
        {},
    )
    for name, weight in weights.items():
        if weight.ndim == 2 and re.search(pattern, name):
            down, up = normal(rng, 2, weight.shape[1]) / 8, normal(rng, len(weight), 2) / 8
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weights[name] = weight + up @ down
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    return weights


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("qwen3_5_moe", r"_attn\..*proj|shared_expert\."),
        ("nemotron_h", "_proj"),
        ("lfm2", r"_proj|\.w\d"),
        ("granitemoehybrid", "_proj|shared_mlp"),
    ],
)
def test_an_adapter_on_a_mixture_or_hybrid_acts_as_if_merged(name, pattern, tmp_path):
    checkpoint = write_case(tmp_path / "model", name)
    merged = adapt(checkpoint, tmp_path / "adapter", pattern)
    runner = load(checkpoint, {"own": str(tmp_path / "adapter")})
    plain, adapted = (DirectBatch(runner).run([IDS], 3, adapter=a).logits for a in (None, "own"))
    save_file(merged, checkpoint / "model.safetensors")
    expected = DirectBatch(load(checkpoint, {})).run([IDS], 3).logits
    assert np.abs(adapted - expected).max() < 1e-3 < 0.1 < np.abs(plain - expected).max()


@pytest.mark.parametrize("is_rotated", [False, True])
def test_an_adapter_on_a_files_own_codes_acts_as_on_its_floats(is_rotated, tmp_path):
    """Gates are stored beside their partners, and an adapter takes its input unrotated."""
    path = wide_llama(tmp_path, lambda _: Type.F32 if is_rotated else Type.Q2_K)
    path = rotated_file(path, 128, Type.Q8_0) if is_rotated else path
    modules = ("self_attn.q_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    shapes = {f"model.layers.0.{name}.weight": np.zeros((256, 256), "f4") for name in modules}
    save_file(shapes, tmp_path / "model.safetensors")
    adapt(tmp_path, tmp_path / "adapter", "_proj")
    kept, floats = (load(path, {"own": str(tmp_path / "adapter")}, q) for q in ("auto", "none"))
    plain, adapted = logits(kept, None, "own")
    [expected] = logits(floats, "own")
    assert distance(adapted, expected) < EIGHT_BITS < distance(plain, expected) / 2
    kept.unload()
    kept.load()
    np.testing.assert_array_equal(logits(kept, "own")[0], adapted)


@pytest.mark.parametrize("module", ["experts.0.up_proj", "mlp.gate", "in_proj_qkvz"])
def test_an_adapter_on_what_cannot_take_one_is_refused_by_name(module, tmp_path):
    checkpoint = write_case(tmp_path / "model", "qwen3_next")
    adapt(checkpoint, tmp_path / "adapter", rf"{module}\.weight")
    with pytest.raises(SetupError, match=f"{module}', which this model lacks or cannot adapt"):
        load(checkpoint, {"own": str(tmp_path / "adapter")})


def edited(tmp_path, options=None, edit=dict):
    folder = shutil.copytree(FOLDER / "everywhere", tmp_path / "edited")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (options or {})))
    save_file(edit(load_file(FOLDER / "everywhere" / weights.name)), weights)
    return {"edited": str(folder)}


def test_bfloat16_factors_are_read(tiny_model, tmp_path):
    adapters = edited(
        tmp_path, edit=lambda t: {k: v.astype(ml_dtypes.bfloat16) for k, v in t.items()}
    )
    (found,) = logits(load(tiny_model, adapters), "edited")
    assert np.linalg.norm(found - RECORDED["everywhere"]) < 0.01 * np.linalg.norm(found)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"an_option_of_the_future": 1},
    ],
)
def test_an_unsupported_option_is_refused_by_name(tiny_model, tmp_path, options):
    with pytest.raises(SetupError, match=f"sets '{next(iter(options))}'"):
        load(tiny_model, edited(tmp_path, options))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t | {f"{QUERY}.lora_A.weight": np.ones((2, 64), "f4")}, "to have the shape"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": np.ones((3, 128), "f4")}, "of one rank"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": np.full((2, 128), np.nan, "f4")}, "NaN"),
        (lambda t: t | {f"{QUERY}.lora_magnitude_vector": np.ones(2, "f4")}, "no LoRA factor"),
        (
            lambda t: {k.replace("layers.1", "layers.9"): v for k, v in t.items()},
            "this model lacks",
        ),
        (lambda t: {}, "holds no weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tiny_model, tmp_path, edit, message):
    with pytest.raises(SetupError, match=message):
        load(tiny_model, edited(tmp_path, edit=edit))


def test_another_models_adapter_is_refused_but_a_mirrors_is_not(tiny_model):
    assert load(tiny_model, BOTH, model_id="mirror/Tiny-Llama").info.adapters
    with pytest.raises(SetupError, match="was trained on 'despina/tiny-llama'"):
        load(tiny_model, BOTH, model_id="despina/other")


@pytest.mark.parametrize(
    "base", ["./a/b", "../a/b", "/a/b", "a/b/c", "models/base", "sft/checkpoint-500", "mine/base"]
)
def test_a_base_that_is_a_folder_is_not_taken_for_a_hub_id(tiny_model, tmp_path, base):
    (tmp_path / "mine/base").mkdir(parents=True)
    adapters = edited(tmp_path, {"base_model_name_or_path": base})
    assert load(tiny_model, adapters, model_id="despina/other").info.adapters == ("edited",)


def test_a_folder_with_no_adapter_is_refused(tiny_model, tmp_path):
    with pytest.raises(SetupError, match=r"adapter_config\.json"):
        load(tiny_model, {"empty": str(tmp_path)})
