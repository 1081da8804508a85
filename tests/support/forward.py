"""Runs a converted model on the paged runner, with no engine in between."""

import numpy as np

from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.settings import DecoderSettings


class Forward:
    def __init__(self, prepared, **settings):
        self.eos_token_ids = prepared.manifest.eos_token_ids
        self._runner = open_runner(prepared.folder, prepared.manifest, DecoderSettings(**settings))

    def run(self, token_ids, start=0, num_outputs=None):
        """Gives every token's outputs unless told otherwise. A `start` of 0 begins anew."""
        if not start:
            self._batch = DirectBatch(self._runner)
        return self._batch.run([list(token_ids)], num_outputs, wants_hidden_states=True)

    def logprobs(self, token_ids):
        logits = self.run(token_ids).logits
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def greedy(self, prompt_ids, max_tokens):
        ids, start = list(prompt_ids), 0
        for _ in range(max_tokens):
            logits = self.run(ids[start:], start, num_outputs=1).logits
            start = len(ids)
            ids.append(int(logits.argmax()))
            if ids[-1] in self.eos_token_ids:
                break
        return ids[len(prompt_ids) :]


def mean_kl(exact, approximate):
    """Of two arrays of logprobs, with a row for each token."""
    return float((np.exp(exact) * (exact - approximate)).sum(axis=1).mean())
