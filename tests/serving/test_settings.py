"""Settings that shape a decoder: task prompts, a draft model, defaults and limits."""

import json

import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.serving.model import open_model
from despina.settings import DecoderSettings
from tests.support.direct import Direct, Refused
from tests.support.server import Server
from tests.support.tiny import tiny_checkpoint

RULES = "You answer as a lighthouse keeper would, briefly, and never about the sea. " * 2
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def configured(tiny_model):
    flags = {
        "--task-prompts": json.dumps({"keeper": RULES}),
        "--spec-model": tiny_model,
        "--spec-tokens": 3,
        "--override-generation-config": '{"max_new_tokens": 5, "top_k": 1}',
        "--max-output-tokens": 41,
        "--stream-interval": 4,
        "--kv-cache-memory-bytes": "512KiB",
        "--threads": 1,
    }
    with Server(
        tiny_model, "--headless", *(word for pair in flags.items() for word in pair)
    ) as server:
        yield Direct(server, "tiny")


def test_a_task_is_a_system_prompt_whose_kv_is_always_there(configured, tiny_server):
    for token_id in range(10, 30):
        configured.generate([token_id] * 100)
    reply = configured.generate(CHAT, task_id="keeper")
    spelled_out = [{"role": "system", "content": RULES}, *CHAT]
    assert reply["ids"] == Direct(tiny_server, "tiny").generate(spelled_out, max_tokens=5)["ids"]
    statistics = reply["statistics"]
    assert statistics["cached_tokens"] >= statistics["task_prefix_tokens"] // 16 * 16 >= 32


def test_a_draft_model_saves_steps_and_changes_nothing(configured, tiny_server):
    reply = configured.generate("Once", max_tokens=41)
    assert reply["ids"] == Direct(tiny_server, "tiny").generate("Once", max_tokens=41)["ids"]
    assert (reply["statistics"]["steps"], reply["statistics"]["drafts_accepted"]) == (11, 30)


def test_defaults_fill_only_what_the_caller_left_unset(configured):
    greedy = configured.generate(CHAT)["ids"]
    assert len(greedy) == 5
    assert configured.generate(CHAT, temperature=50)["ids"] == greedy
    assert configured.generate(CHAT, temperature=50, top_k=0, seed=1)["ids"] != greedy


def test_too_many_tokens_are_clamped(configured):
    reply = configured.generate(CHAT, max_tokens=10**12)
    assert (len(reply["ids"]), reply["finish_reason"]) == (41, ["length"])


def test_the_stream_interval_gathers_all_but_the_first_token(configured):
    options = {"max_tokens": 11, "force_disable_sp_run": True}
    stream = configured.call(options, text_input="a", stream=True, return_num_output_tokens=True)
    assert [each["num_output_tokens"][0] for each in stream] == [1, 4, 4, 2]


def test_beams_that_could_not_all_fit_are_refused(configured):
    with pytest.raises(Refused, match="beams of 41 tokens do not fit"):
        configured.generate("a", num_beams=32, max_tokens=40)


def opened(checkpoint, **settings):
    folder = prepare(str(checkpoint), SourceSettings()).folder
    return open_model(folder, DecoderSettings(threads=1, **settings))


def test_sampling_defaults_come_from_the_model_or_the_named_folder(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "warm")
    config = {"temperature": 0.6, "top_k": None, "do_sample": True, "pad_token_id": 0}
    (checkpoint / "generation_config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    assert opened(checkpoint).sampling_defaults == {
        "temperature": 0.6,
        "do_sample": True,
        "top_k": 50,
    }
    assert opened(checkpoint, generation_config="vllm").sampling_defaults == {}
    assert opened(checkpoint, generation_config=str(tmp_path)).sampling_defaults == {"top_p": 0.5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 5000}, "context of only 2,048"),
        ({"max_model_len": 2000, "kv_cache_memory_bytes": "128KiB"}, "--kv-cache-memory-bytes"),
        ({"task_prompts": {"a": "b"}, "enable_prefix_caching": False}, "prefix cach"),
        ({"task_prompts": {"long": "word " * 3000}}, "'long' has .* tokens"),
        ({"spec_method": "draft_model"}, "needs a --spec-model"),
        ({"override_generation_config": {"temprature": 1}}, "Unknown field 'temprature'"),
        ({"override_generation_config": {"n": 2}}, "n cannot have a default"),
        ({"generation_config": "/no/such/folder"}, "cannot be read"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_settings_that_cannot_work_stop_the_load(tiny_model, settings, message):
    with pytest.raises(SetupError, match=message):
        opened(tiny_model, **settings)


def test_a_tokenizer_far_larger_than_the_model_is_refused(tmp_path):
    folder = prepare(
        str(tiny_checkpoint(tmp_path / "narrow", vocab_size=100)), SourceSettings()
    ).folder
    with pytest.raises(SetupError, match="logits for only 100"):
        open_model(folder, DecoderSettings(threads=1))


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other = prepare(str(tiny_checkpoint(tmp_path / "other", sentencepiece=True)), SourceSettings())
    with pytest.raises(SetupError, match="another vocabulary"):
        opened(tiny_model, spec_model=str(other.folder))


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"max_model_len": 64}, "raise --max-model-len, which may be up to 2,048"),
        ({"kv_cache_memory_bytes": "128KiB"}, "raise --kv-cache-memory-bytes"),
    ],
)
def test_an_overflow_names_the_flag_that_set_the_limit(tiny_model, settings, cure):
    assert cure in opened(tiny_model, **settings).overflow_cure
