"""When the engine's thread sends what its steps have made."""

import queue

import pytest

from despina.protocol.calls import GenerationRequest
from despina.runners.paged.pool import KvPools
from despina.serving import loop
from tests.support.in_process import InProcess
from tests.support.server import PATIENCE

EACH_STEP = [["delta"]] * 5 + [["delta", "done"]]


class Sends(queue.SimpleQueue):
    send = queue.SimpleQueue.put


@pytest.mark.parametrize(
    ("via", "seconds", "interval", "expected"),
    [
        ("gateway", 1e6, None, [["delta"], ["delta"] * 5 + ["done"]]),
        ("gateway", 1e-9, None, EACH_STEP),
        ("gateway", 1e6, 1, EACH_STEP),
        ("python", 1e6, None, EACH_STEP),
    ],
)
def test_quick_steps_share_a_send_but_the_first_token_and_the_end_never_wait(
    tiny_model, monkeypatch, via, seconds, interval, expected
):
    monkeypatch.setattr(loop, "_SEND_SECONDS", seconds)
    options = {"max_tokens": 6, "ignore_eos": True, "force_disable_sp_run": True}
    request = GenerationRequest(prompt="a", options=options, origin={"via": via})
    with InProcess(tiny_model, stream_interval=interval) as decoder:
        decoder.service.generate(sends := Sends(), "", request)
        for types in [["accepted"], *expected]:
            assert [event.type for event in sends.get(timeout=PATIENCE)] == types


def test_an_idle_engine_gives_memory_to_the_blocks_that_the_next_prompt_will_take(
    tiny_model, monkeypatch
):
    touched = queue.SimpleQueue()
    monkeypatch.setattr(KvPools, "touch_block", lambda _, group, block: touched.put(block))
    request = GenerationRequest(prompt=[5] * 40, options={"max_tokens": 1})
    with InProcess(tiny_model, block_size=16) as decoder:
        decoder.service.generate(Sends(), "", request)
        assert len({touched.get(timeout=PATIENCE) for _ in range(2)}) == 2
