"""Who waits for whom. The encoder is the real one, let through a tile at a time."""

import queue
import threading

import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import ErrorCode
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Done, Failed
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings
from tests.support.pictures import asking, noise
from tests.support.server import PATIENCE, wait_for

NUM_TILES = 7


class HeldEncoder:
    def __init__(self, tower):
        self._encode, tower.encode = tower.encode, self.encode
        self._passes = threading.Semaphore(0)
        self.calls = []

    def let_through(self, count=1000):
        self._passes.release(count)

    def encode(self, tile):
        self.calls.append(tile)
        assert self._passes.acquire(timeout=PATIENCE)
        return self._encode(tile)


class Caller:
    def __init__(self, decoder, *parts, **options):
        self._ending = queue.SimpleQueue()
        request = GenerationRequest(messages=asking(*parts), options={"max_tokens": 2, **options})
        decoder.generate(self, "", request)

    def send(self, events):
        if isinstance(last := events[-1], Done | Failed):
            self._ending.put(last.as_error().code if isinstance(last, Failed) else "done")

    def outcome(self):
        return self._ending.get(timeout=PATIENCE)


@pytest.fixture
def start(vision_model):
    opened = []

    def start(**settings):
        prepared = prepare(str(vision_model), SourceSettings())
        model = open_model(prepared.folder, DecoderSettings(threads=1, **settings))
        encoder = HeldEncoder(model.media.towers["image"])
        opened.append((DecoderService(model), encoder))
        return opened[-1]

    yield start
    for decoder, encoder in opened:
        encoder.let_through()
        decoder.close()


def picture(seed=0):
    return noise(60, 40, seed)


def test_text_known_pictures_and_refusals_do_not_wait_for_the_encoder(start):
    decoder, encoder = start()
    encoder.let_through(NUM_TILES)
    assert Caller(decoder, picture()).outcome() == "done"
    waiting = [Caller(decoder, picture(seed)) for seed in range(1, 13)]
    assert Caller(decoder, "Hello").outcome() == "done"
    assert Caller(decoder, picture()).outcome() == "done"
    assert Caller(decoder, b"damaged").outcome() is ErrorCode.INVALID_REQUEST
    encoder.let_through()
    assert {caller.outcome() for caller in waiting} == {"done"}


def test_requests_that_bring_one_picture_at_once_share_its_encoding_even_with_no_cache(start):
    decoder, encoder = start(mm_processor_cache_gb=0)
    callers = [Caller(decoder, picture(), picture(), f"Question {n}") for n in range(6)]
    wait_for(lambda: not decoder._image_readers._waiting)
    encoder.let_through()
    assert {caller.outcome() for caller in callers} == {"done"}
    assert len(encoder.calls) == NUM_TILES


def test_a_cancelled_request_stops_encoding_and_the_next_goes_on_from_there(start):
    decoder, encoder = start()
    leaving = Caller(decoder, picture())
    encoder.let_through(2)
    wait_for(lambda: len(encoder.calls) == 3)
    decoder.cancel(leaving, "")
    assert leaving.outcome() is ErrorCode.CANCELLED
    encoder.let_through()
    assert Caller(decoder, picture(1)).outcome() == "done"
    assert len(encoder.calls) == 3 + NUM_TILES
    assert Caller(decoder, picture()).outcome() == "done"
    assert len(encoder.calls) == 2 * NUM_TILES


def test_a_deadline_counts_the_time_spent_encoding(start):
    decoder, _ = start()
    assert Caller(decoder, picture(), timeout_ms=50).outcome() is ErrorCode.TIMEOUT


def test_the_cache_drops_the_least_recently_used(start):
    picture_gb = NUM_TILES * 16 * 128 * 4 / 2**30
    decoder, encoder = start(mm_processor_cache_gb=2.5 * picture_gb, enable_prefix_caching=False)
    encoder.let_through()
    totals = []
    for seed in (0, 1, 0, 2, 0, 1):
        assert Caller(decoder, picture(seed)).outcome() == "done"
        totals.append(len(encoder.calls) / NUM_TILES)
    assert totals == [1, 2, 2, 3, 3, 4]


def test_the_servers_size_options_are_defaults(start):
    decoder, encoder = start(mm_processor_kwargs='{"max_pixels": 1024}')
    encoder.let_through()
    assert Caller(decoder, picture()).outcome() == "done"
    assert len(encoder.calls) == 1
    assert Caller(decoder, picture(), mm_processor_kwargs={"max_pixels": 10**6}).outcome() == "done"
    assert len(encoder.calls) == 1 + NUM_TILES
