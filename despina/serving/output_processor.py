"""Turns the engine's events for one request into the caller's."""

import math
import time
from base64 import b64encode
from io import BytesIO
from itertools import takewhile
from typing import TypeVar

import numpy as np

from despina.engine.choices import ChoiceScoring
from despina.engine.events import Finish, PromptScored, TokenChosen
from despina.engine.request import Request
from despina.engine.scores import Score
from despina.engine.trace import StepRecord, chrome_trace
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import (
    LOWEST_LOGPROB,
    Accepted,
    Delta,
    Done,
    FinishReason,
    GenerationEvent,
    PromptProgress,
    PromptScores,
    ScoredToken,
    Statistics,
    TokenScore,
    ToolCallDelta,
)
from despina.protocol.options import GenerationOptions
from despina.protocol.step import Routes
from despina.serving.model import Model
from despina.text import Piece, PreparedPrompt, ReplyReader, Tokenizer
from despina.text.stops import TokenStops, as_words

# Above this mean loss the perplexity would overflow a float32.
_MAX_MEAN_LOSS = 88.0

Kind = TypeVar("Kind", bound=TokenScore)


class OutputProcessor:
    def __init__(
        self,
        id: str,
        asked: GenerationRequest,
        received_at: float,
        request: Request,
        prompt: PreparedPrompt,
        model: Model,
    ) -> None:
        """What was asked has the model's defaults and a seed filled in by now."""
        self.request = request
        self._id, self._received_at = id, received_at
        self._model = model
        self._options = options = asked.options
        self._tokenizer = model.text.tokenizer
        stop_phrases = as_words(options.stop_words_list)
        self._choices = [
            _Choice(options, prompt.new_reader(), TokenStops(stop_phrases))
            for _ in range(options.n)
        ]
        self._first_token_at: float | None = None
        self._losses: list[float] = []
        self._prompt_routes: list[Routes] = []
        self._prompt_scores: PromptScores | None = None
        if options.prompt_logprobs is not None:
            first = _unscored_token(request.prompt_ids[0], self._tokenizer)
            self._prompt_scores = PromptScores(type="prompt_scores", id=id, tokens=[first])
        self.accepted = Accepted(
            type="accepted",
            id=id,
            prompt_tokens=len(request.prompt_ids),
            seed=options.seed or 0,
            prompt_text=self._prompt_text(asked) if asked.echo else None,
            prompt_token_ids=request.prompt_ids if options.return_token_ids else None,
        )

    def progress(self) -> PromptProgress:
        stats = self.request.stats
        return PromptProgress(
            type="prompt_progress",
            id=self._id,
            total=len(self.request.prompt_ids),
            cache=stats.cached_tokens,
            processed=stats.processed_tokens,
            time_ms=round((time.monotonic() - (stats.first_step_at or 0)) * 1000, 3),
        )

    def add_scores(self, event: PromptScored) -> None:
        self._prompt_routes += event.routes
        self._losses += [-max(score.logprob, LOWEST_LOGPROB) for score in event.scores]
        if self._prompt_scores is not None:
            self._prompt_scores.tokens += [
                _scored_token(score, self._tokenizer) for score in event.scores
            ]

    def add_token(self, token: TokenChosen) -> bool:
        """True if the text has ended the choice while the engine would go on with it."""
        choice = self._choices[token.choice]
        # Accepted drafts can run past a stop string.
        if choice.finish_reason is not None:
            return False
        self._first_token_at = self._first_token_at or time.monotonic()
        choice.add(token)
        return choice.finish_reason is not None and token.finish is None

    def take_news(self) -> list[GenerationEvent]:
        events: list[GenerationEvent] = []
        if self._prompt_scores is not None and len(self._losses) + 1 == len(
            self.request.prompt_ids
        ):
            events.append(self._prompt_scores)
            self._prompt_scores = None
        for index, choice in enumerate(self._choices):
            if choice.has_delta(self._model.settings.stream_interval or 1):
                events.append(delta := choice.take_delta(self._id, index, self._tokenizer))
                if choice.num_tokens == len(delta.token_ids):
                    delta.cached_tokens = self.request.stats.cached_tokens
                if delta.finish_reason:
                    delta.routed_experts = self._routed_experts(choice)
        return events

    def conclude(self) -> list[GenerationEvent]:
        # Only a request for no tokens gets here with a choice unfinished.
        for choice in self._choices:
            choice.finish("length")
        done = Done(type="done", id=self._id, statistics=self.statistics(), loss=self._loss())
        if isinstance(search := self.request.search, ChoiceScoring):
            done.choice_probs = search.probabilities
        if (steps := self.request.stats.timeline) is not None:
            queue = StepRecord("queue", self._received_at, steps[0].started_at)
            done.timeline = chrome_trace([queue, *steps], self._received_at)
        return [*self.take_news(), done]

    def _routed_experts(self, choice: "_Choice") -> str | None:
        """As in vLLM: every position but the reply's last, which the model has not been given."""
        routes, first = self._prompt_routes + choice.routes, self.request.first_routed
        if first is None or not routes:
            return None
        np.save(file := BytesIO(), np.stack(routes)[first - self.request.first_output :])
        return b64encode(file.getvalue()).decode()

    def _prompt_text(self, asked: GenerationRequest) -> str:
        options = asked.options
        if isinstance(asked.prompt, str) and options.truncate_prompt_tokens is None:
            return asked.prompt
        return self._tokenizer.decode(self.request.prompt_ids, skip_special_tokens=False)

    def _loss(self) -> list[float] | None:
        if self._options.calculate_loss == 1:
            return [math.exp(min(sum(self._losses) / len(self._losses), _MAX_MEAN_LOSS))]
        return self._losses if self._options.calculate_loss else None

    def statistics(self) -> Statistics:
        stats, now = self.request.stats, time.monotonic()

        def elapsed_ms(moment: float | None) -> float:
            return round(((moment or now) - self._received_at) * 1000, 3)

        return Statistics(
            prompt_tokens=len(self.request.prompt_ids),
            cached_tokens=stats.cached_tokens,
            task_prefix_tokens=self._num_task_tokens(),
            output_tokens=sum(choice.num_tokens for choice in self._choices),
            reasoning_tokens=sum(choice.reader.reasoning_tokens for choice in self._choices),
            total_ms=elapsed_ms(now),
            wait_ms=elapsed_ms(stats.first_step_at),
            first_token_ms=elapsed_ms(self._first_token_at),
            steps=stats.steps,
            preemptions=stats.preemptions,
            recomputed_tokens=stats.recomputed_tokens,
            drafts_offered=stats.drafts_offered,
            drafts_accepted=stats.drafts_accepted,
            pd_sep=stats.transfer_seconds is not None,
            transfer_ms=round((stats.transfer_seconds or 0) * 1000, 3),
            global_request_id=self._options.global_request_id,
        )

    def _num_task_tokens(self) -> int:
        prefixes = self._model.task_prefixes.get(self._options.task_id or "", [])
        return max((_common_length(each, self.request.prompt_ids) for each in prefixes), default=0)


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, first, second)))


class _Choice:
    """Turns one choice's tokens into deltas."""

    def __init__(self, options: GenerationOptions, reader: ReplyReader, stops: TokenStops) -> None:
        self.reader = reader
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None
        #: One for each token: those of the position before it.
        self.routes: list[Routes] = []
        self._options = options
        self._stops = stops
        self._stop_reason: str | int | None = None
        self._logprob_sum = 0.0
        self._whole_text = ""
        self._has_said_finish = False
        # What has come since the last delta.
        self._tokens: list[TokenChosen] = []
        self._pieces: list[Piece] = []

    def add(self, token: TokenChosen) -> None:
        """Reads a token. The choice may finish here even if the engine would go on."""
        self.num_tokens += 1
        self._tokens.append(token)
        if token.routes is not None:
            self.routes.append(token.routes)
        if token.score is not None:
            self._logprob_sum += max(token.score.logprob, LOWEST_LOGPROB)

        shows_stop = self._options.include_stop_str_in_output
        if token.finish == "stop":
            if token.token_id in self._options.stop_token_ids:
                self._stop_reason = token.token_id
            self._read(self._stops.held + [token.token_id] * shows_stop)
            self.finish("stop")
            return
        safe_ids, is_stop = self._stops.push(token.token_id, self._may_stop)
        self._read(safe_ids)
        if is_stop or token.finish:
            self._read(self._stops.held if shows_stop or not is_stop else [])
            self.finish("stop" if is_stop else "length")

    def finish(self, finish: Finish) -> None:
        """Only the first call counts."""
        if self.finish_reason is not None:
            return
        self._pieces.append(self.reader.finish(truncated=finish == "length"))
        is_call = finish == "stop" and self.reader.called_tools
        self.finish_reason = "tool_calls" if is_call else finish

    def has_delta(self, stream_interval: int) -> bool:
        if self.finish_reason is not None:
            return not self._has_said_finish
        # The first token is never kept waiting.
        return len(self._tokens) >= min(stream_interval, max(1, self.num_tokens))

    def take_delta(self, request_id: str, index: int, tokenizer: Tokenizer) -> Delta:
        tokens, pieces, options = self._tokens, self._pieces, self._options
        self._tokens, self._pieces = [], []
        self._has_said_finish = self.finish_reason is not None
        tool_calls: list[ToolCallDelta] = [call for piece in pieces for call in piece.tool_calls]
        delta = Delta(
            type="delta",
            id=request_id,
            choice=index,
            token_ids=[token.token_id for token in tokens],
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=tool_calls or None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        if not options.return_incremental:
            delta.text = self._whole_text = self._whole_text + delta.text

        scores = [token.score for token in tokens if token.score is not None]
        if options.logprobs is not None:
            delta.logprobs = [_scored_token(score, tokenizer) for score in scores]
        if options.return_softmax_probs:
            delta.softmax_probs = [math.exp(score.logprob) for score in scores]
        if options.return_cum_log_probs:
            delta.cumulative_logprob = self._logprob_sum
        if tokens and tokens[0].collected:
            delta.tensors = {
                name: np.stack([token.collected[name] for token in tokens])
                for name in tokens[0].collected
            }
        return delta

    @property
    def _may_stop(self) -> bool:
        return self.num_tokens > self._options.min_tokens

    def _read(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if self.finish_reason is not None:
                return
            self._pieces.append(piece := self.reader.push(token_id, self._may_stop))
            if piece.stop is not None:
                self._stop_reason = piece.stop
                self.finish("stop")


def _scored_token(score: Score, tokenizer: Tokenizer) -> ScoredToken:
    top = [
        _spelled(TokenScore, tokenizer, token_id, logprob, rank)
        for rank, (token_id, logprob) in enumerate(score.top, start=1)
    ]
    token = _spelled(ScoredToken, tokenizer, score.token_id, score.logprob, score.rank)
    token.top = top
    return token


def _unscored_token(token_id: int, tokenizer: Tokenizer) -> ScoredToken:
    return _spelled(ScoredToken, tokenizer, token_id, None, None)


def _spelled(
    kind: type[Kind],
    tokenizer: Tokenizer,
    token_id: int,
    logprob: float | None,
    rank: int | None,
) -> Kind:
    utf8 = tokenizer.token_bytes(token_id)
    return kind(
        token_id=token_id,
        text=utf8.decode(errors="replace"),
        utf8=list(utf8),
        logprob=None if logprob is None else max(logprob, LOWEST_LOGPROB),
        rank=rank,
    )
