"""Which thread does a request's slow work, and who waits for it."""

import threading

import pytest

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import Generate, GenerationRequest, decode_call, encode_call
from despina.serving import service
from despina.text.masks import CompiledGrammar
from tests.support.in_process import InProcess, Pending
from tests.support.server import PATIENCE, wait_for

WORDS = {"structured_outputs": {"regex": "[a-z ]{40}"}, "ignore_eos": False, "n": 3}


@pytest.fixture(scope="module")
def decoder(tiny_model):
    with InProcess(tiny_model) as decoder:
        yield decoder


def test_a_reply_goes_on_while_anothers_mask_is_made(decoder, monkeypatch):
    options = WORDS | {"temperature": 1, "seed": 1}
    expected, _ = decoder.generate("Once", **options)
    gate, threads, advance = threading.Event(), [], CompiledGrammar.advance

    def held(grammar, *arguments):
        threads.append(threading.current_thread().name)
        assert gate.wait(PATIENCE)
        grammar._give_way()  # As a costly one does.
        return advance(grammar, *arguments)

    monkeypatch.setattr(CompiledGrammar, "advance", held)
    costly = decoder.start("Once", **options)
    wait_for(lambda: threads)
    assert len(decoder.generate("Hello")[0][0]) == 8
    assert (costly.num_deltas, len(threads)) == (3, 1)
    gate.set()
    assert costly.result()[0] == expected
    assert set(threads) == {"masks_0"}


def test_a_batch_takes_one_worker_and_stops_when_its_client_leaves(decoder, monkeypatch):
    gate, begun, process_input = threading.Event(), [], service.process_input

    def held(state, *arguments):
        if state.asked.batch_id:
            begun.append(state.asked.prompt)
            assert gate.wait(PATIENCE)
        return process_input(state, *arguments)

    monkeypatch.setattr(service, "process_input", held)
    client = Pending()
    for prompt in "abcdefgh":
        decoder.service.generate(client, prompt, GenerationRequest(prompt=prompt, batch_id="b"))
    wait_for(lambda: begun)
    assert len(decoder.generate("Hello")[0][0]) == 8
    decoder.service.cancel_all(client)
    for _ in range(8):
        with pytest.raises(RequestError) as refusal:
            client.result()
        assert refusal.value.code is ErrorCode.CANCELLED
    gate.set()
    wait_for(lambda: not decoder.service._workers._waiting)
    assert begun == ["a"]


def test_a_batchs_options_are_sent_and_parsed_once():
    first = GenerationRequest(prompt="a", batch_id="b", options={"stop_words_list": [[7] * 999]})
    second = first.with_options(timeout_ms=5).model_copy(update={"prompt": "b"})
    alone = second.model_copy(update={"batch_id": None})
    sent = received = None
    sizes, stops = [], []
    for request in first, second, second, alone:
        payload = encode_call(Generate.after(sent, "stream", "id", request))
        sent, received = request, decode_call(payload).whole_request(received)
        assert received.model_dump(exclude_unset=True) == request.model_dump(exclude_unset=True)
        sizes.append(len(payload) > 999)
        stops.append(received.options.stop_words_list)
    assert sizes == [True, False, False, True]
    assert stops[0] is stops[1] is stops[2]
    with pytest.raises(RequestError, match="was refused"):
        Generate.after(first, "stream", "id", second).whole_request(None)
