import math
import queue

import numpy as np
import pytest

from despina import LLM
from despina.errors import ErrorCode, RequestError, SetupError
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Accepted, Done, Failed
from despina.protocol.speech import Audio
from despina.speech import transcriber
from despina.speech.recording import open_recording
from tests.support.in_process import InProcess
from tests.support.server import PATIENCE, wait_for
from tests.support.sounds import wav
from tests.support.speech import CASES, RATE, SAMPLE, chirps, recorded, tiny_whisper_checkpoint


class Listener:
    def __init__(self, decoder, samples, prompt="", options=None, **hearing):
        self.events = queue.SimpleQueue()
        audio = Audio(data=wav(samples), **hearing)
        request = GenerationRequest(prompt=prompt, audio=audio, options=options or {})
        decoder.service.generate(self, "", request)

    def send(self, events):
        for event in events:
            self.events.put(event)

    def segments(self):
        segments = []
        while not isinstance(event := self.events.get(timeout=PATIENCE), Done):
            if isinstance(event, Failed):
                raise event.as_error()
            segments += getattr(event, "segments", None) or []
        self.done = event
        return segments


def listen_to(decoder, case, **options):
    return Listener(decoder, case.samples, case.prompt, options, **case.hearing)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_whisper_checkpoint(tmp_path_factory.mktemp("models") / "hearing")


@pytest.fixture(scope="module")
def exact(checkpoint):
    with InProcess(checkpoint, "none", kv_cache_dtype="float32") as decoder:
        yield decoder


@pytest.fixture(scope="module")
def usual(checkpoint):
    with InProcess(checkpoint) as decoder:
        yield decoder


@pytest.mark.parametrize("name", CASES)
def test_unquantised_it_is_transformers(exact, name):
    case, expected = CASES[name], recorded()[name]
    with open_recording(wav(case.samples), 80) as recording:
        rows = exact.model.speech.encode(recording.features(0)).rows
    np.testing.assert_allclose(rows.T[SAMPLE], np.array(expected["rows"]), atol=2e-3)

    listener = listen_to(exact, case)
    segments = listener.segments()
    assert math.log(segments[0].no_speech_prob) == pytest.approx(
        expected["no_speech_logprob"], abs=2e-3
    )
    assert listener.done.heard.language == case.hearing.get("language", expected["language"])
    for ours, theirs in zip(segments, expected["segments"], strict=True):
        # Transformers keeps the timestamp that opens the segment which a window cut short.
        has_spare = min(theirs["tokens"][-2:]) > exact.model.speech.form.no_timestamps
        assert ours.tokens == theirs["tokens"][: -1 if has_spare else None]
        assert ours.end == pytest.approx(min(theirs["end"], case.seconds), abs=0.011)


def test_the_answer_is_the_same_in_a_crowd_in_chunks_preempted_and_from_the_cache(
    usual, checkpoint
):
    alone = [listen_to(usual, case, cache_prompt=False).segments() for case in CASES.values()]
    crowd = [listen_to(usual, case) for case in CASES.values()]
    assert [each.segments() for each in crowd] == alone
    assert crowd[0].done.statistics.cached_tokens >= 1500

    pool = usual.model.engine.kv_cache.layout.peak_bytes(2 * 1552 + 16, 1)
    tight = {"kv_cache_memory_bytes": pool, "max_num_batched_tokens": 333}
    with InProcess(checkpoint, enable_prefix_caching=False, **tight) as decoder:
        loop, engine = decoder.service._loop, decoder.model.engine
        loop.after_step = lambda: engine.totals.steps % 23 or engine.scheduler.preempt_all()
        crowd = [listen_to(decoder, case) for case in CASES.values()]
        assert [each.segments() for each in crowd] == alone
        assert all(each.done.statistics.preemptions for each in crowd)


def test_python_callers_get_the_same(usual, checkpoint, tmp_path):
    sounds = [chirps(2), chirps(3, seed=1)]
    (path := tmp_path / "first.wav").write_bytes(wav(sounds[0]))
    with LLM(checkpoint, threads=1) as llm:
        heard = llm.transcribe([path, wav(sounds[1])], "the word", language="fr")
        assert llm.transcribe(str(path), "the word", language="fr") == heard[:1]
        with pytest.raises(RequestError, match="task"):
            llm.transcribe(path, task="sing")
    for transcript, sound in zip(heard, sounds, strict=True):
        [segment] = Listener(usual, sound, "the word", language="fr").segments()
        assert (transcript.segments, transcript.text) == ([segment], segment.text.lstrip())


def test_another_sound_is_not_answered_from_the_cache(usual):
    first, second = (Listener(usual, chirps(2, seed)).segments() for seed in (11, 12))
    assert first[0].no_speech_prob != second[0].no_speech_prob


def test_silence_gives_no_text_and_no_language(usual):
    dither = np.random.default_rng(0).integers(-1, 2, 40 * RATE, np.int16)
    listener = Listener(usual, dither)
    assert listener.segments() == []
    assert (listener.done.heard.language, listener.done.heard.seconds) == (None, 40)


@pytest.mark.parametrize("pause", [17, 29, 61])
def test_speech_after_silence_keeps_its_time(usual, pause):
    segments = Listener(usual, np.r_[np.zeros(pause * RATE, np.int16), chirps(5)]).segments()
    assert segments[0].seek == pytest.approx(100 * pause - 50, abs=5)
    assert pause - 1 < segments[0].start < segments[-1].end <= pause + 5


def test_a_window_that_the_model_takes_for_no_speech_gives_no_text(usual, monkeypatch):
    # Whisper-tiny's figures for "Thank you." from a hum, and for real sentences.
    assert transcriber.is_invented(0.85, -0.98)
    assert not (transcriber.is_invented(0.85, -0.4) or transcriber.is_invented(0.05, -1.5))
    [segment] = Listener(usual, chirps(2)).segments()
    monkeypatch.setattr(transcriber, "_MAX_NO_SPEECH_PROB", segment.no_speech_prob / 2)
    assert Listener(usual, chirps(2)).segments() == []


def test_a_repetitive_window_is_tried_again_but_only_a_confident_retry_is_taken(usual, monkeypatch):
    [greedy] = Listener(usual, chirps(2)).segments()
    monkeypatch.setattr(
        transcriber._Attempt, "is_repetitive", property(lambda a: a.temperature < 0.3)
    )
    assert Listener(usual, chirps(2)).segments() == [greedy]
    monkeypatch.setattr(transcriber, "_MIN_AVG_LOGPROB", -99)
    first, second = (Listener(usual, chirps(2)).segments() for _ in range(2))
    assert first == second and first[0].temperature == 0.4


def test_a_temperature_draws_by_the_seed(usual):
    first, same, other = (
        Listener(usual, chirps(2), options={"temperature": 1, "seed": seed}).segments()
        for seed in (1, 1, 2)
    )
    assert first == same != other


def test_a_cancel_stops_the_work(usual):
    listener = Listener(usual, np.tile(chirps(1), 900))
    assert isinstance(listener.events.get(timeout=PATIENCE), Accepted)
    usual.service.cancel(listener, "")
    with pytest.raises(RequestError) as failure:
        listener.segments()
    assert failure.value.code is ErrorCode.CANCELLED
    wait_for(lambda: not usual.service._listeners._waiting)
    assert not usual.model.engine.has_requests and usual.status().num_used_blocks == 0


def test_steps_wait_for_a_window_in_the_encoder_but_cancels_do_not(usual, monkeypatch):
    turns, encode = queue.SimpleQueue(), usual.model.speech.encode
    monkeypatch.setattr(usual.model.speech, "encode", lambda features: turns.get()(features))
    loop, engine = usual.service._loop, usual.model.engine
    for _ in range(3):
        Listener(usual, chirps(2))
    wait_for(lambda: loop._num_holds == 3)
    steps = engine.totals.steps
    turns.put(encode)
    [ready] = wait_for(lambda: [each.sink for each in loop.requests.values() if each.latest_pass])
    usual.service.cancel(ready, "")
    with pytest.raises(RequestError):
        ready.segments()
    assert engine.totals.steps == steps
    turns.put(lambda _: 1 / 0)
    turns.put(encode)
    wait_for(lambda: not loop.requests)
    assert engine.totals.steps > steps


def test_what_it_cannot_honour_is_refused(usual, checkpoint):
    with pytest.raises(RequestError, match="give one of: de, en, fr"):
        Listener(usual, chirps(1), language="xx").segments()
    with pytest.raises(RequestError, match="top_k means nothing"):
        Listener(usual, chirps(1), options={"top_k": 3}).segments()
    with pytest.raises(RequestError, match="Send it audio"):
        usual.generate("a", max_tokens=None, ignore_eos=None, logprobs=None)
    with pytest.raises(SetupError, match="--block-size must divide 1,536"):
        InProcess(checkpoint, block_size=80)
    with pytest.raises(SetupError, match="calibrated on text"):
        InProcess(checkpoint, "int4")


def test_an_english_only_model_is_told_no_language(tmp_path):
    with InProcess(tiny_whisper_checkpoint(tmp_path / "en", is_multilingual=False)) as decoder:
        listener = Listener(decoder, chirps(2), language="en-GB")
        # Of its 40 positions, only two are the prompt's.
        assert len(listener.segments()[0].tokens) == 38
        with pytest.raises(RequestError, match="cannot translate"):
            Listener(decoder, chirps(2), task="translate").segments()
