"""What a request gets for the sampling options that it leaves out."""

import json
from types import SimpleNamespace

import pytest

from despina.cli.commands import DEFAULT_MODEL
from despina.protocol.calls import GenerationRequest, Tokenize
from despina.protocol.options import GenerationOptions
from despina.serving.defaults import (
    default_system_prompt,
    describe_sampling,
    sampling_defaults,
    with_defaults,
)
from despina.settings import DecoderSettings
from tests.support.in_process import InProcess, prompt_of
from tests.support.tiny import tiny_checkpoint
from tests.support.wire import user

GREEDY = "greedy, with repetition_penalty 1.1, repeat_last_n 64, repeat_free_tokens 64"


def defaults_of(config, **settings):
    return sampling_defaults(SimpleNamespace(generation_config=config), DecoderSettings(**settings))


def filled(config, **asked):
    return with_defaults(GenerationOptions(**asked), defaults_of(config), spare_seed=7)


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({"pad_token_id": 0}, {}, GREEDY),
        ({"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.0}, {}, GREEDY),
        (
            {"do_sample": False, "repetition_penalty": 1.05},
            {},
            "greedy, with repetition_penalty 1.05",
        ),
        ({"do_sample": True, "top_k": None}, {}, "sampled at temperature 1, with top_k 50"),
        ({"do_sample": True, "temperature": 0.6, "top_k": 0}, {}, "sampled at temperature 0.6"),
        ({}, {"generation_config": "vllm"}, "sampled at temperature 1"),
        ({}, {"override_generation_config": {"temperature": 0.7}}, "sampled at temperature 0.7"),
        ({}, {"override_generation_config": {"repetition_penalty": 1}}, "greedy"),
        ({"do_sample": True}, {"override_generation_config": {"do_sample": False}}, GREEDY),
    ],
)
def test_a_checkpoint_is_sampled_only_if_it_or_the_server_asks(config, settings, words):
    assert describe_sampling(defaults_of(config, **settings)) == words


@pytest.mark.parametrize(
    "asked", [{"n": 2}, {"seed": 0}, {"top_p": 0.9}, {"top_k": 9}, {"min_p": 0.1}, {"do_sample": 1}]
)
def test_a_request_for_variety_is_sampled(asked):
    options = filled({"temperature": 0.6}, **asked)
    assert (options.temperature, options.repetition_penalty) == (0.6, 1)


@pytest.mark.parametrize("asked", [{"n": 1}, {"seed": -1}, {"top_p": 1}, {"top_k": -1}])
def test_idle_values_ask_for_no_variety(asked):
    options = filled({}, **asked)
    assert (options.temperature, options.end_loops) == (0, True)


@pytest.mark.parametrize(
    "asked",
    [{"temperature": 0}, {"do_sample": False}, {"num_beams": 2}, {"presence_penalty": 0.5}],
)
def test_the_penalty_against_loops_yields_to_a_requests_own_choice(asked):
    options = filled({}, **asked)
    assert (options.repetition_penalty, options.repeat_last_n) == (1, -1)


def test_do_sample_false_is_greedy_at_any_temperature():
    assert filled({"do_sample": True}, do_sample=False, temperature=2).temperature == 0


@pytest.mark.parametrize("config", [{}, {"do_sample": True}])
def test_the_seed_that_is_returned_repeats_the_reply(config):
    first = filled(config)
    assert filled(config, seed=first.seed).model_dump() == first.model_dump()


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "roomy"
    tiny_checkpoint(folder, max_position_embeddings=4300, num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps({}))
    with InProcess(
        folder, kv_cache_memory_bytes="2MiB", default_system_prompt="Be brief."
    ) as decoder:
        yield decoder


def test_the_context_is_the_only_limit_of_a_reply(roomy):
    assert roomy.generate([5] * 100, max_tokens=-1)[1].output_tokens == 4200


def test_a_loop_is_cut_and_said_to_be_unless_the_caller_gives_a_length(roomy):
    def ending(**options):
        options = {"temperature": None, "ignore_eos": False, "allowed_token_ids": [7], **options}
        before = roomy.status().requests.finished["length"]
        length = roomy.generate([5], **options)[1].output_tokens
        return length, roomy.status().requests.finished["length"] - before

    drafted = ending(max_tokens=-1, sp_input_lookup=True)
    assert drafted == ending(max_tokens=-1, force_disable_sp_run=True) == (514, 1)
    assert ending(max_tokens=600, sp_input_lookup=True) == (600, 1)


def test_a_reply_is_plainly_greedy_until_it_is_long_enough_to_loop(roomy):
    def token_ids(**options):
        return [each.token_id for each in roomy.generate([5], max_tokens=128, **options)[0][0]]

    default, greedy = token_ids(temperature=None), token_ids(temperature=0)
    assert default[:64] == greedy[:64] and default != greedy


def test_without_cache_prompt_nothing_is_reused_or_left_for_others(roomy):
    def cached(**options):
        return roomy.generate(prompt_of(1, 40), **options)[1].cached_tokens

    assert [cached(cache_prompt=False), cached(), cached(cache_prompt=False), cached()] == [
        0,
        0,
        0,
        32,
    ]


def test_the_default_system_prompt_serves_only_a_chat_that_has_none(roomy):
    def prompt(**fields):
        token_ids = roomy.ask(Tokenize(request=GenerationRequest(**fields))).token_ids
        return roomy.model.text.tokenizer.decode(token_ids, False)

    assert "Be brief." in prompt(messages=user("Hi"))
    assert "Be brief." not in prompt(messages=[{"role": "system", "content": "a"}, *user("Hi")])
    assert prompt(prompt="Hi") == "Hi"


def test_the_default_model_has_a_system_prompt_that_can_be_turned_off():
    manifest = SimpleNamespace(source_id=DEFAULT_MODEL)
    assert default_system_prompt(manifest, DecoderSettings()) == "You are a helpful assistant."
    assert default_system_prompt(manifest, DecoderSettings(default_system_prompt="")) is None
