"""Drives `despina.text` as the decoder does."""

import json
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

from despina.protocol.calls import GenerationRequest
from despina.settings import DecoderSettings
from despina.text import TextModel
from tests.support.text_cases import PLAIN, RECORDING, write_folder
from tests.support.tiny_tokenizer import EOS_ID

HELLO = [{"role": "user", "content": "hello"}]


@cache
def recording():
    return json.loads(RECORDING.read_text())


@cache
def text_model(tokenizer="bytes", template=PLAIN, **settings):
    with TemporaryDirectory() as folder:
        write_folder(Path(folder), tokenizer, template)
        return TextModel.load(Path(folder), DecoderSettings(**settings), [EOS_ID])


def prepare(model, prompt=HELLO, system_prompt=None, **options):
    """`prompt` is a conversation, a text or token ids."""
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    request = GenerationRequest(**{"messages" if is_chat else "prompt": prompt}, options=options)
    return model.prepare(request, 8192, system_prompt)


def prompt_text(model, *arguments, **options):
    return model.tokenizer.decode(prepare(model, *arguments, **options).token_ids, False)


def byte_ids(text):
    """One token for each byte, in any of the tiny tokenizers."""
    return [3 + byte for byte in text.encode()]


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    stop: str | None = None
    ids: list = field(default_factory=list, compare=False)

    def add(self, piece):
        self.text += piece.text
        self.reasoning += piece.reasoning
        self.stop = self.stop or piece.stop
        for delta in piece.tool_calls:
            is_first = delta.index == len(self.calls)
            assert (delta.id is not None) == (delta.name is not None) == is_first
            if is_first:
                self.calls.append([delta.name, ""])
                self.ids.append(delta.id)
            self.calls[delta.index][1] += delta.arguments


def read(prompt, token_ids, truncated=False):
    reader, reply = prompt.new_reader(), Reply()
    for token_id in token_ids:
        reply.add(reader.push(token_id))
        if reply.stop:
            break
    reply.add(reader.finish(truncated))
    assert reader.called_tools == (bool(reply.calls) and reply.calls[-1][1].endswith("}"))
    return reply


def read_cut(prompt, text, cuts):
    """Reads the text as if the model's tokens ended just at these bytes."""
    data, prompt = text.encode(), copy(prompt)
    tokens = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    prompt._format = form = copy(prompt._format)
    form.tokenizer, form.hidden_ids = SimpleNamespace(token_bytes=tokens.__getitem__), ()
    return read(prompt, range(len(tokens)))


def allows(model, prompt, reply):
    """Whether the grammar lets the model write this reply, as text or tokens, and then end."""
    token_ids = model.tokenizer.encode_inner(reply) if isinstance(reply, str) else reply
    constraint = prompt.new_constraint()
    for count, token_id in enumerate([*token_ids, EOS_ID]):
        logits = np.zeros(model.tokenizer.vocab_size, np.float32)
        constraint(logits, token_ids[:count])
        if logits[token_id] != 0:
            return False
    return True


def babble(model, prompt, seed, favourites='"]}', max_tokens=2000):
    """The tokens of a model that picks at random, with a liking for some characters."""
    random = np.random.default_rng(seed)
    constraint, token_ids = prompt.new_constraint(), []
    while len(token_ids) < max_tokens:
        logits = random.gumbel(size=model.tokenizer.vocab_size).astype(np.float32)
        logits[[EOS_ID, *byte_ids(favourites)]] += 2.5
        constraint(logits, token_ids)
        if (token_id := int(logits.argmax())) == EOS_ID:
            return token_ids
        token_ids.append(token_id)
    raise AssertionError(f"The reply does not end: {model.tokenizer.decode(token_ids)!r}")
