"""From a recording to its segments. Each window is encoded once, and decoded by the engine."""

import hashlib
import math
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from despina.engine.draws import Draws
from despina.engine.events import TokenChosen
from despina.engine.sampler import Sampler
from despina.engine.scores import log_softmax
from despina.errors import invalid, quoted
from despina.formats.manifest import GRAPH_FILE
from despina.formats.speech import (
    FEATURES,
    FRAMES_PER_SECOND,
    SPEECH_FOLDER,
    WINDOW_FRAMES,
    SpeechFormat,
)
from despina.isolation import stop_unless_wanted
from despina.protocol.speech import Hearing, Segment
from despina.protocol.step import Floats, PromptEmbeds
from despina.runners.paged.session import PackedSession
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings
from despina.speech.recording import Recording
from despina.speech.timestamps import cut, timestamp_rules
from despina.text import Tokenizer

#: The thresholds and temperatures of the Whisper paper, section 4.5.
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
#: Only a prompt's last tokens are used, and they cannot be spread over more than this.
_MAX_PROMPT_CHARS = 2**14


class RunPass(Protocol):
    def __call__(
        self, source: PromptEmbeds, prompt_ids: list[int], max_tokens: int, draws: Draws
    ) -> list[TokenChosen]:
        """Has the engine write until the end token, and waits for that."""


class SpeechModel:
    """Safe to share between threads."""

    def __init__(
        self, decoder: Path, settings: DecoderSettings, tokenizer: Tokenizer, text_positions: range
    ) -> None:
        """`text_positions` are those of a sequence that follow the encoder's rows."""
        folder = decoder / SPEECH_FOLDER
        self.form = SpeechFormat.read(folder)
        self.tokenizer = tokenizer
        self.text_positions = text_positions
        graph = folder / GRAPH_FILE
        own = DecoderSettings(
            threads=settings.threads, packed_cache_size=settings.packed_cache_size
        )
        self._encoder = PackedSession(read_graph(graph), graph, own)
        self.weights_bytes = self._encoder.weights_bytes
        # One window keeps all the cores busy, and each more would only take memory.
        self._turn = threading.Lock()

    def check(self, hearing: Hearing) -> None:
        codes = list(self.form.languages) or ["en"]
        if hearing.language not in (None, *codes):
            raise invalid(
                f"This model does not know the language {quoted(hearing.language or '')}. Leave "
                f"it out, or give one of: {', '.join(sorted(codes))}.",
                "language",
            )
        if hearing.task == "translate" and not self.form.tasks:
            raise invalid("This model knows only English, so it cannot translate.", "model")

    def encode(self, features: Floats) -> PromptEmbeds:
        with self._turn:
            stop_unless_wanted()
            [rows] = self._encoder.run({FEATURES: features})
        return PromptEmbeds(0, len(rows), hashlib.sha256(features.data).digest(), rows)

    def prompt_ids(self, prompt: str) -> list[int]:
        """What goes before each window: the prompt, as if it had just been said."""
        if not (text := prompt.strip()[-_MAX_PROMPT_CHARS:]):
            return []
        token_ids = self.tokenizer.encode(f" {text}", add_special_tokens=False, as_text=True)
        words = [each for each in token_ids if each < self.form.end]
        return [self.form.start_of_prompt, *words[1 - len(self.text_positions) // 2 :]]

    def text_of(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode([each for each in token_ids if each < self.form.end])

    def suppress(self, logits: Floats, output_ids: list[int]) -> None:
        first = [] if output_ids else self.form.suppressed_at_first
        logits[[each for each in self.form.suppressed + first if each < len(logits)]] = -np.inf


def is_invented(no_speech_prob: float, avg_logprob: float) -> bool:
    """The paper's rule, but the surer it is of no speech, the surer it must be of any text."""
    if no_speech_prob <= _MAX_NO_SPEECH_PROB:
        return False
    return avg_logprob < _MIN_AVG_LOGPROB + math.log(no_speech_prob / _MAX_NO_SPEECH_PROB)


class _Attempt(NamedTuple):
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float

    @property
    def is_confident(self) -> bool:
        return self.avg_logprob >= _MIN_AVG_LOGPROB

    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO


@dataclass
class Transcriber:
    """Of one recording. A window is not shown the text before it, so no error can spread."""

    model: SpeechModel
    encode: Callable[[Floats], PromptEmbeds]
    run: RunPass
    recording: Recording
    #: Its language is filled in at the first window with speech.
    hearing: Hearing
    prompt_ids: list[int]
    temperature: float
    seed: int
    _num_segments: int = 0

    def windows(self) -> Iterator[list[Segment]]:
        seek = 0
        while seek < self.recording.num_frames:
            stop_unless_wanted()
            segments, num_heard = self._hear(seek)
            yield segments
            seek += num_heard

    def _hear(self, seek: int) -> tuple[list[Segment], int]:
        """The segments of the window that begins at this frame, and the frames that they cover."""
        if num_skipped := self.recording.frames_to_skip(seek):
            return [], num_skipped
        num_frames = min(WINDOW_FRAMES, self.recording.num_frames - seek)
        if (features := self.recording.features(seek)) is None:
            return [], num_frames
        source = self.encode(features)
        language, no_speech_prob = self._first_impression(source)
        best = self._attempt(source, language, self.temperature)
        if is_invented(no_speech_prob, best.avg_logprob):
            return [], num_frames
        if best.is_repetitive and not self.temperature:
            # If no retry is better, the speaker may really have said it over and over.
            retries = (self._attempt(source, language, each) for each in _RETRY_TEMPERATURES)
            best = next((e for e in retries if e.is_confident and not e.is_repetitive), best)
        self.hearing.language = language

        pieces, num_heard = cut(best.token_ids, self.model.form, num_frames)
        segments = []
        for token_ids, start, end in pieces:
            if (text := self.model.text_of(token_ids)).strip():
                segments.append(
                    Segment(
                        id=self._num_segments,
                        seek=seek,
                        start=(seek + start) / FRAMES_PER_SECOND,
                        end=(seek + end) / FRAMES_PER_SECOND,
                        text=text,
                        tokens=token_ids,
                        temperature=best.temperature,
                        avg_logprob=best.avg_logprob,
                        compression_ratio=best.compression_ratio,
                        no_speech_prob=no_speech_prob,
                    )
                )
                self._num_segments += 1
        return segments, num_heard

    def _first_impression(self, source: PromptEmbeds) -> tuple[str, float]:
        """The token after the start names the language, or says that there is no speech."""
        form = self.model.form
        draws = Draws(collectors={"logprobs": lambda row, _: log_softmax(row.logits)})
        [token] = self.run(source, [form.start], 1, draws)
        logprobs = token.collected["logprobs"]
        likeliest = max(form.languages, key=lambda c: logprobs[form.languages[c]], default="en")
        return self.hearing.language or likeliest, float(np.exp(logprobs[form.no_speech]))

    def _attempt(self, source: PromptEmbeds, language: str, temperature: float) -> _Attempt:
        model, form = self.model, self.model.form
        prompt_ids = [*self.prompt_ids, form.start]
        if form.languages:
            prompt_ids += [form.languages[language], form.tasks[self.hearing.task]]
        # Only timestamps can tell where the next window has to begin.
        if self.hearing.timestamps or self.recording.num_frames > WINDOW_FRAMES:
            rules = [model.suppress, timestamp_rules(form)]
        else:
            rules, prompt_ids = [model.suppress], [*prompt_ids, form.no_timestamps]
        sampler = Sampler(temperature, seed=self.seed)
        draws = Draws(sampler, [rules], num_alternatives=0, logprobs_mode="processed_logprobs")
        tokens = self.run(source, prompt_ids, len(model.text_positions) - len(prompt_ids), draws)

        token_ids = [each.token_id for each in tokens if each.token_id != form.end]
        logprob = sum(each.score.logprob for each in tokens if each.score) / len(tokens)
        text = model.text_of(token_ids).encode()
        return _Attempt(token_ids, temperature, logprob, len(text) / len(zlib.compress(text)))
