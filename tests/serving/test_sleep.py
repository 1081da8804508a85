import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import Sleep, WakeUp
from tests.support.exports import export_folder
from tests.support.in_process import InProcess, prompt_of
from tests.support.server import wait_for

PROMPT = prompt_of(0, 100)
LONG = {"max_tokens": 300, "force_disable_sp_run": True}


@pytest.fixture(scope="module")
def shared(tiny_model):
    draft = prepare(str(tiny_model), SourceSettings()).folder
    settings = {"spec_model": str(draft), "task_prompts": {"task": "Be brief. " * 20}}
    with InProcess(tiny_model, enable_sleep_mode=True, spec_tokens=4, **settings) as decoder:
        yield decoder


@pytest.fixture
def decoder(shared):
    yield shared
    shared.ask(WakeUp())


def under_way(decoder):
    pending = decoder.start(PROMPT, **LONG)
    wait_for(lambda: pending.num_deltas)
    return pending


def test_a_sleeping_decoder_refuses_and_wakes_to_the_same_answers(decoder):
    answer, _ = decoder.generate(PROMPT)
    pinned = decoder.status().num_pinned_blocks
    asleep = decoder.ask(Sleep())
    assert (asleep.is_sleeping, asleep.healthy, asleep.num_cached_blocks) == (True, True, 0)
    with pytest.raises(RequestError, match="/wake_up"):
        decoder.generate(PROMPT)

    assert decoder.ask(WakeUp(tags=["weights"])).is_sleeping
    assert not decoder.ask(WakeUp(tags=["kv_cache"])).is_sleeping
    found, statistics = decoder.generate(PROMPT)
    assert found == answer and statistics.drafts_accepted
    assert decoder.status().num_pinned_blocks == pinned > 0


def test_level_0_keeps_the_cache(decoder):
    decoder.generate(PROMPT)
    assert decoder.ask(Sleep(level=0)).is_sleeping
    decoder.ask(WakeUp())
    assert decoder.generate(PROMPT)[1].cached_tokens == 96


def test_requests_in_hand_are_kept_waited_for_or_ended(decoder):
    answer, _ = decoder.generate(PROMPT, **LONG)
    kept = under_way(decoder)
    assert decoder.ask(Sleep(mode="keep")).num_waiting == 1
    decoder.ask(WakeUp())
    assert kept.result()[0] == answer

    awaited = under_way(decoder)
    assert decoder.ask(Sleep(mode="wait")).is_sleeping
    assert awaited.result()[0] == answer
    decoder.ask(WakeUp())

    ended = under_way(decoder)
    decoder.ask(Sleep())
    with pytest.raises(RequestError, match="asleep") as raised:
        ended.result()
    assert raised.value.code is ErrorCode.UNAVAILABLE


def test_it_needs_its_flag(tiny_model):
    with InProcess(tiny_model) as decoder, pytest.raises(RequestError, match="--enable-sleep-mode"):
        decoder.ask(Sleep())


def test_the_stock_runner_sleeps_too(tmp_path):
    export = export_folder("llama-with-past", tmp_path / "export")
    with InProcess(export, "auto", runner="stock", enable_sleep_mode=True) as decoder:
        answer, _ = decoder.generate(PROMPT[:20])
        assert decoder.ask(Sleep()).is_sleeping
        decoder.ask(WakeUp())
        assert decoder.generate(PROMPT[:20])[0] == answer
