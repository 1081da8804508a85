"""Turns one choice's tokens into deltas."""

import math

import numpy as np

from despina.engine.events import Finish, TokenChosen
from despina.protocol.events import LOWEST_LOGPROB, Delta, FinishReason, ToolCallDelta
from despina.protocol.options import GenerationOptions
from despina.protocol.step import Routes
from despina.serving.scoring import scored_token
from despina.serving.token_stops import TokenStops
from despina.text import Piece, ReplyReader, Tokenizer


class Choice:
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
            delta.logprobs = [scored_token(score, tokenizer) for score in scores]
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
