import pytest

from despina.protocol.calls import Inspect, SetKvBudget
from tests.support.in_process import InProcess, prompt_of, resident_bytes
from tests.support.server import wait_for

WHOLE, SHARE = 4_000_000, 1_000_000


@pytest.fixture
def decoder(tiny_model):
    with InProcess(tiny_model, kv_cache_memory_bytes=WHOLE, max_model_len=256) as opened:
        yield opened


def resized(decoder, num_bytes):
    decoder.ask(SetKvBudget(num_bytes=num_bytes))
    decoder.ask(Inspect())  # The engine's thread answers this one, and so has seen the other.
    return decoder.model.engine.kv_cache


def test_a_pool_that_shrinks_under_load_changes_no_answer_and_gives_memory_back(decoder):
    prompts = [prompt_of(seed, 150) for seed in range(40)]
    alone = [decoder.generate(prompt, max_tokens=40)[0] for prompt in prompts]
    (pool,) = decoder.model.runner.kv.pools
    assert resident_bytes(pool) > 3 * SHARE

    crowd = [decoder.start(prompt, max_tokens=40) for prompt in prompts]
    kv_cache = resized(decoder, SHARE)

    assert [each.result()[0] for each in crowd] == alone
    wait_for(lambda: kv_cache.layout.budget_bytes == SHARE)
    decoder.ask(Inspect())
    kv_cache.check_integrity([])
    assert resident_bytes(pool) < 2 * SHARE  # A toy's blocks share pages with their neighbours.
    assert resized(decoder, 10 * WHOLE).layout == decoder.model.runner.kv.layout


def test_it_always_keeps_room_for_one_whole_context(decoder):
    assert resized(decoder, 0).max_tokens() == 256
    assert decoder.generate(prompt_of(0, 200), max_tokens=56)[1].output_tokens == 56


def test_beams_that_were_accepted_keep_their_room(decoder):
    options = {"num_beams": 4, "max_tokens": 200, "logprobs": 0}
    beams = decoder.start(prompt_of(0, 50), **options)
    wait_for(lambda: decoder.status().num_running or beams.num_deltas)

    resized(decoder, 0)

    assert beams.result()[1].prompt_tokens == 50
