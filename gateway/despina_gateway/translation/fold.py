"""Joins one choice's deltas into the single delta that says it all."""

from itertools import groupby

from despina.protocol.events import Delta, ToolCallDelta


def fold(deltas: list[Delta]) -> Delta:
    calls = [piece for delta in deltas for piece in delta.tool_calls or []]
    logprobs = [token for delta in deltas for token in delta.logprobs or []]
    probabilities = [value for delta in deltas for value in delta.softmax_probs or []]
    return deltas[-1].model_copy(
        update={
            "token_ids": [token_id for delta in deltas for token_id in delta.token_ids],
            "text": "".join(delta.text for delta in deltas),
            "reasoning": "".join(delta.reasoning for delta in deltas),
            "tool_calls": _fold_calls(calls) or None,
            "logprobs": logprobs or None,
            "softmax_probs": probabilities or None,
        }
    )


def _fold_calls(pieces: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """A call's pieces are never interleaved with another's."""
    calls = [list(call) for _, call in groupby(pieces, key=lambda piece: piece.index)]
    return [
        call[0].model_copy(update={"arguments": "".join(piece.arguments for piece in call)})
        for call in calls
    ]
