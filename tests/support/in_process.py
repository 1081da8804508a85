"""A whole decoder in the test's own process, which starts far sooner than one in Triton."""

import ctypes
import mmap
import queue
from collections import defaultdict

import numpy as np

from despina.convert import SourceSettings, prepare
from despina.protocol.calls import GenerationRequest, GetStatus
from despina.protocol.events import Delta, Done, Failed, PromptScores
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings
from tests.support.server import PATIENCE


class Pending:
    """A request under way."""

    def __init__(self):
        self._events = queue.SimpleQueue()
        self.num_deltas = 0

    def send(self, events):
        for event in events:
            self.num_deltas += isinstance(event, Delta)
            self._events.put(event)

    def result(self):
        """Every token and logprob, by choice, and the request's statistics."""
        answer = defaultdict(list)
        while True:
            match self._events.get(timeout=PATIENCE):
                case Delta() as delta:
                    answer[delta.choice] += delta.logprobs
                case PromptScores() as scores:
                    answer["prompt"] = scores.tokens
                case Failed() as failed:
                    raise failed.as_error()
                case Done() as done:
                    return dict(answer), done.statistics


class InProcess:
    def __init__(self, checkpoint, quantization="int8", **settings):
        folder = prepare(str(checkpoint), SourceSettings(quantization=quantization)).folder
        self.model = open_model(folder, DecoderSettings(**{"threads": 1, **settings}))
        self.service = DecoderService(self.model)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.service.close()

    def start(self, prompt, session_id=None, **options):
        """Greedy, and eight tokens long, unless told otherwise."""
        options = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1, **options}
        request = GenerationRequest(prompt=prompt, options=options, session_id=session_id)
        self.service.generate(pending := Pending(), "", request)
        return pending

    def generate(self, prompt, **options):
        return self.start(prompt, **options).result()

    def ask(self, query):
        self.service.ask(query, (answers := queue.SimpleQueue()).put)
        if isinstance(answer := answers.get(timeout=PATIENCE), Failed):
            raise answer.as_error()
        return answer.result

    def status(self):
        return self.ask(GetStatus())


def prompt_of(seed, length):
    return [3 + (seed + index * index) % 250 for index in range(length)]


def resident_bytes(array):
    pages = np.zeros(-(-array.nbytes // mmap.PAGESIZE), np.uint8)
    address, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    assert ctypes.CDLL(None).mincore(address, size, ctypes.c_void_p(pages.ctypes.data)) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE
