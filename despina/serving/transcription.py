"""Serves a request with audio. Its thread waits while the engine runs each pass over a window."""

import secrets
import time

from despina.engine.draws import Draws
from despina.engine.events import TokenChosen
from despina.engine.request import Request
from despina.errors import invalid
from despina.isolation import stop_unless_wanted
from despina.protocol.events import Accepted, Delta, Done, GenerationEvent, Statistics
from despina.protocol.speech import Heard, Segment
from despina.protocol.step import Floats, PromptEmbeds
from despina.serving.input_processor import priority_of
from despina.serving.loop import EngineLoop
from despina.serving.model import Model
from despina.serving.request_state import Pass, RequestState
from despina.speech.recording import open_recording
from despina.speech.transcriber import Transcriber

_OPTIONS = {
    *("temperature", "seed", "timeout_ms", "priority", "cache_salt", "cache_prompt"),
    "return_token_ids",
}
_POLL_SECONDS = 0.1


class Transcription:
    def __init__(self, state: RequestState, model: Model, loop: EngineLoop) -> None:
        if not model.speech:
            raise invalid(f"{model.description.model_id} takes no audio. Name a speech model.")
        self._state, self._loop, self._speech = state, loop, model.speech
        options = state.asked.options
        for name in options.model_dump(exclude=_OPTIONS, exclude_defaults=True):
            raise invalid(f"{name} means nothing for a transcription. Leave it out.", name)
        self._priority = priority_of(options, model)
        self._cache_salt = options.cache_salt if options.cache_prompt else secrets.token_hex(16)
        self._statistics = Statistics(prompt_tokens=0)
        self._has_text = False

    def serve(self, spare_seed: int) -> None:
        state, speech, statistics = self._state, self._speech, self._statistics
        audio, prompt, options = state.asked.audio, state.asked.prompt, state.asked.options
        if not (audio and isinstance(prompt, str)):
            raise invalid("This is a speech model. Send it audio, with any prompt as plain text.")
        speech.check(audio)
        hearing, prompt_ids = audio.model_copy(), speech.prompt_ids(prompt)
        temperature = options.temperature if "temperature" in options.model_fields_set else 0
        # A greedy transcript's retries are drawn, and they too must be the same each time.
        seed = (spare_seed if temperature else 0) if options.seed is None else options.seed
        with open_recording(audio.data, speech.form.num_mel_bins) as recording:
            self._say(
                Accepted(type="accepted", id=state.id, prompt_tokens=len(prompt_ids), seed=seed)
            )
            statistics.wait_ms = self._elapsed_ms()
            transcriber = Transcriber(
                speech, self._encode, self._run, recording, hearing, prompt_ids, temperature, seed
            )
            for segments in filter(None, transcriber.windows()):
                statistics.first_token_ms = statistics.first_token_ms or self._elapsed_ms()
                self._say(*map(self._delta, segments))
        statistics.total_ms = self._elapsed_ms()
        heard = Heard(language=hearing.language, seconds=recording.seconds)
        self._say(
            Delta(type="delta", id=state.id, finish_reason="stop"),
            Done(type="done", id=state.id, statistics=statistics, heard=heard),
        )

    def _encode(self, features: Floats) -> PromptEmbeds:
        """Windows that are ready are encoded first, so that they go on to share their steps."""
        with self._loop.holding_steps():
            return self._speech.encode(features)

    def _run(
        self, source: PromptEmbeds, prompt_ids: list[int], max_tokens: int, draws: Draws
    ) -> list[TokenChosen]:
        request = Request(
            self._state.key,
            [0] * self._speech.text_positions.start + prompt_ids,
            max_tokens,
            draws,
            stop_token_ids=frozenset([self._speech.form.end]),
            prompt_embeds=[source],
            cache_salt=self._cache_salt,
            priority=self._priority,
        )
        current = Pass(request)
        self._loop.post(lambda: self._loop.start_pass(self._state, current))
        while not current.has_ended.wait(_POLL_SECONDS):
            stop_unless_wanted()
        statistics = self._statistics
        statistics.prompt_tokens += len(request.prompt_ids)
        statistics.cached_tokens += request.stats.cached_tokens
        statistics.steps += request.stats.steps
        statistics.preemptions += request.stats.preemptions
        statistics.recomputed_tokens += request.stats.recomputed_tokens
        return current.tokens

    def _delta(self, segment: Segment) -> Delta:
        text = segment.text if self._has_text else segment.text.lstrip()
        self._has_text = True
        self._statistics.output_tokens += len(segment.tokens)
        return Delta(
            type="delta", id=self._state.id, token_ids=segment.tokens, text=text, segments=[segment]
        )

    def _say(self, *events: GenerationEvent) -> None:
        self._loop.post(lambda: self._loop.say(self._state, list(events)))

    def _elapsed_ms(self) -> float:
        return round((time.monotonic() - self._state.received_at) * 1000, 3)
