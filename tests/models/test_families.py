"""Every family, against the logits that Transformers gave for the same tiny checkpoint."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.architecture import _find_family
from despina.models.families import FAMILIES, WRAPPERS
from despina.models.family import Family
from tests.kernels.operators import normal
from tests.support.families import CASES, COLUMNS, POSITIONS, TOKEN_IDS, recording, write_case
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint

TOLERANCE = 2e-4
#: Between them, every kind of expert, of recurrent layer and of cache.
MIXED = ["gpt_oss", "granitemoehybrid", "lfm3", "nemotron_h-moe", "qwen3_next", "mistral4"]


def exact_model(folder, **source):
    prepared = prepare(str(folder), SourceSettings(quantization="none", **source))
    return Forward(prepared, kv_cache_dtype="float32", threads=1, max_model_len=len(TOKEN_IDS))


def error_against_recording(folder, name, form="published", **source):
    result, recorded = exact_model(folder, **source).run(TOKEN_IDS), recording(name)["forms"][form]
    logits = result.logits[POSITIONS][:, COLUMNS] - recorded["logits"]
    hidden = result.hidden_states[-1, COLUMNS] - recorded["last_hidden_state"]
    return max(np.abs(logits).max(), np.abs(hidden).max())


def test_every_family_has_a_case():
    saved = [recording(name)["config_as_version_5_saves_it"] for name in CASES]
    tried = {
        each["model_type"]
        for config in saved
        for each in (config, config.get("text_config", config))
    }
    assert {*FAMILIES, *WRAPPERS} - tried == {"idefics3", "smolvlm"}  # See tests/models/towers.


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_as_published_and_as_version_5_saves_it(name, tmp_path):
    assert error_against_recording(write_case(tmp_path, name), name) < TOLERANCE

    config, form = recording(name)["config_as_version_5_saves_it"], [*recording(name)["forms"]][-1]
    assert error_against_recording(write_case(tmp_path, name, config, form), name, form) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in CASES for option in CASES[name].decisive]
)
def test_the_recording_would_catch_an_ignored_option(name, option, tmp_path):
    decisive = {key: value for key, value in CASES[name].decisive.items() if key != option}
    folder = write_case(tmp_path, name, CASES[name]._replace(decisive=decisive).config())
    try:
        assert error_against_recording(folder, name) > 5 * TOLERANCE
    except SetupError as error:
        assert "the tensor" in str(error)  # Without the option, the weights do not fit.


@pytest.mark.parametrize("name", ["llama3", "smollm2", "phi3", "gemma3_text", "gpt2", "granite"])
def test_quantised_models_stay_close_to_float32(name, tmp_path):
    folder = write_case(tmp_path, name)
    exact = exact_model(folder).run(TOKEN_IDS).logits

    # Not KL: a random model with tied embeddings is sure of its answer whatever the error.
    def relative_error(quantization):
        model = Forward(prepare(str(folder), SourceSettings(quantization=quantization)), threads=1)
        return np.linalg.norm(model.run(TOKEN_IDS).logits - exact) / np.linalg.norm(exact)

    assert 0.001 < relative_error("int8") < 0.05 < relative_error("int4") < 0.3


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize(
    "name", ["gemma3_text", "gemma4_text", "gemma4", "gpt2", "ministral3", "olmo3", *MIXED]
)
def test_a_prompt_in_pieces_gives_the_same_bits(name, quantization, tmp_path):
    folder = write_case(tmp_path, name)
    model = Forward(prepare(str(folder), SourceSettings(quantization=quantization)), threads=1)
    whole = model.run(TOKEN_IDS).logits

    assert model.run(TOKEN_IDS[:120], num_outputs=0).logits.shape == (0, whole.shape[1])
    assert np.array_equal(model.run(TOKEN_IDS[120:329], 120, num_outputs=3).logits, whole[326:329])
    assert np.array_equal(model.run(TOKEN_IDS[329:], 329).logits, whole[329:])


@pytest.mark.parametrize("name", MIXED)
def test_quantised_mixtures_and_hybrids_stay_close_to_float32(name, tmp_path):
    folder = write_case(tmp_path, name)
    exact = exact_model(folder).run(TOKEN_IDS).logits

    # The median, since rounding may send the odd token to another expert.
    def error(quantization):
        model = Forward(prepare(str(folder), SourceSettings(quantization=quantization)), threads=1)
        return np.median(np.linalg.norm(model.run(TOKEN_IDS).logits - exact, axis=1))

    at_8_bits, at_4_bits = error("int8"), error("int4")
    # Random models differ widely in how they amplify an error, so noise is the yardstick.
    file, rng = folder / "model.safetensors", np.random.default_rng(0)
    noisy = {
        key: weight * (1 + 0.01 * (weight.ndim > 1) * normal(rng, *weight.shape))
        for key, weight in load_file(file).items()
    }
    save_file(noisy, file)
    with_noise = error("none")
    assert at_8_bits < 2 * with_noise < at_4_bits < 12 * with_noise


def test_gpt_oss_in_mxfp4_as_it_is_published(tmp_path):
    rng, levels = np.random.default_rng(0), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    config = CASES["gpt_oss"].config() | {"quantization_config": {"quant_method": "mxfp4"}}
    file = write_case(tmp_path / "packed", "gpt_oss", config) / "model.safetensors"
    packed, plain = load_file(file), load_file(file)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = scales = rng.integers(120, 124, codes.shape[:3], np.uint8)
        values = np.append(levels, -levels)[codes] * 2 ** (scales[..., None] - 127.0)
        plain[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).astype("f4", "C")
    save_file(packed, file)
    save_file(plain, write_case(tmp_path / "plain", "gpt_oss") / file.name)
    models = [exact_model(tmp_path / form) for form in ("packed", "plain")]
    assert np.array_equal(*(model.run(TOKEN_IDS).logits for model in models))

    save_file(packed | {f"{name}_scales": scales[:, 1:].copy()}, file)
    with pytest.raises(SetupError, match="blocks and scales"):
        exact_model(file.parent)


def test_nemotron_with_the_remote_code_and_draft_head_that_it_is_published_with(tmp_path):
    config = recording("nemotron_h-moe")["config_as_version_5_saves_it"]
    config |= {"auto_map": {"AutoConfig": "own.Config"}, "time_step_limit": [0, float("inf")]}
    config |= {"mamba_num_groups": 2, "mamba_state_dim": 16, "num_query_groups": 2}
    file = write_case(tmp_path, "nemotron_h-moe", config) / "model.safetensors"
    save_file(load_file(file) | {"mtp.layers.0.norm.weight": np.ones(128, np.float32)}, file)
    assert error_against_recording(tmp_path, "nemotron_h-moe") < TOLERANCE


def test_deepseek_in_fp8_with_the_remote_code_and_draft_head_that_it_is_published_with(tmp_path):
    config = CASES["deepseek_v3"].config() | {"auto_map": {"AutoConfig": "own.Config"}}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    config |= {"ep_size": 1, "seq_aux": True, "aux_loss_alpha": 0.001}
    config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    file = write_case(tmp_path / "narrow", "deepseek_v3", config) / "model.safetensors"
    narrow, plain, rng = load_file(file), load_file(file), np.random.default_rng(0)
    for name in [name for name in plain if "_proj" in name]:
        rows, columns = plain[name].shape
        scales = rng.uniform(1e-2, 1e-1, (-(-rows // 32), -(-columns // 32))).astype(np.float32)
        factors = scales.repeat(32, 0).repeat(32, 1)[:rows, :columns]
        narrow[name] = (plain[name] / factors).astype(ml_dtypes.float8_e4m3fn)
        narrow[f"{name}_scale_inv"], plain[name] = scales, narrow[name].astype(np.float32) * factors
    # Mistral 4's has these too.
    narrow["model.layers.1.mlp.experts.down_proj_activation_scale"] = np.ones(6, np.float32)
    save_file(narrow | {"model.layers.2.enorm.weight": np.ones(128, np.float32)}, file)
    save_file(plain, write_case(tmp_path / "plain", "deepseek_v3") / file.name)
    models = [exact_model(tmp_path / form) for form in ("narrow", "plain")]
    assert np.array_equal(*(model.run(TOKEN_IDS).logits for model in models))


def test_gemma4_saved_with_the_projections_that_shared_layers_do_not_use(tmp_path):
    file = write_case(tmp_path, "gemma4") / "model.safetensors"
    unused = {
        "model.language_model.layers.5.self_attn.k_proj.weight": np.ones((64, 128), np.float32)
    }
    save_file(load_file(file) | unused, file)
    assert error_against_recording(tmp_path, "gemma4") < TOLERANCE


def test_overrides_mean_what_the_same_keys_in_the_file_do(tmp_path):
    case = CASES["llama3"]
    folder = write_case(tmp_path, "llama3", case._replace(decisive={}).config())
    assert error_against_recording(folder, "llama3") > TOLERANCE
    assert error_against_recording(folder, "llama3", hf_overrides=case.decisive) < TOLERANCE


def test_longrope_has_its_long_factors_only_in_a_longer_context(tmp_path):
    prepared = prepare(str(write_case(tmp_path, "phi3-long")), SourceSettings(quantization="none"))
    assert (prepared.manifest.context_length, prepared.manifest.long_context_length) == (64, 2048)
    unset, short, long = (
        Forward(prepared, kv_cache_dtype="float32", max_model_len=length).run(TOKEN_IDS[:17]).logits
        for length in (None, 64, 65)
    )
    recorded = recording("phi3-long")["forms"]["published"]["logits"][POSITIONS.index(16)]
    assert np.array_equal(unset, short)
    assert np.abs(long[16, COLUMNS] - recorded).max() < TOLERANCE < np.abs(short - long).max()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats_in_shards_are_read_exactly(dtype, tmp_path):
    narrow = tiny_checkpoint(tmp_path / "narrow", dtype=dtype, shards=3)
    wide = tiny_checkpoint(tmp_path / "wide")
    weights = {n: w for file in narrow.glob("*.safetensors") for n, w in load_file(file).items()}
    save_file({n: w.astype(np.float32) for n, w in weights.items()}, wide / "model.safetensors")
    assert np.array_equal(*(exact_model(folder).run(TOKEN_IDS).logits for folder in (narrow, wide)))


def test_gpt2_saved_without_its_prefix_and_with_mask_buffers(tmp_path):
    file = write_case(tmp_path, "gpt2") / "model.safetensors"
    weights = {name.removeprefix("transformer."): w for name, w in load_file(file).items()}
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.float32)}, file)
    assert error_against_recording(tmp_path, "gpt2") < TOLERANCE


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_tied_embeddings_are_stored_once_even_if_saved_twice(quantization, tmp_path):
    def stored_bytes():
        prepared = prepare(str(tmp_path), SourceSettings(quantization=quantization))
        graph = prepared.manifest.graph_path(prepared.folder)
        return graph.with_name("model.onnx.data").stat().st_size

    tiny_checkpoint(tmp_path)
    untied = stored_bytes()
    file = tiny_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tied = stored_bytes()
    weights = load_file(file)
    table = weights["model.embed_tokens.weight"]
    assert untied - tied >= table.size

    save_file(weights | {"lm_head.weight": table}, file)
    assert stored_bytes() == tied
    save_file(weights | {"lm_head.weight": -table}, file)
    assert stored_bytes() == untied


@pytest.mark.parametrize("name", CASES)
def test_a_family_that_declares_a_shared_key_reads_it(name):
    """Otherwise the key would be neither applied nor refused."""
    family = _find_family(CASES[name]._replace(wrapper=None).config())
    for key, method in [
        ("sliding_window", "window"),
        ("layer_types", "get_layer_types"),
        ("partial_rotary_factor", "rotated_share"),
    ]:
        assert key not in family.model_fields or getattr(family, method) != getattr(Family, method)
