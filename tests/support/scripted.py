"""A one-layer Llama checkpoint whose weights are set so that it says what a test scripts.

    scripted_checkpoint(path, {
        "/hello": "Hello there.",                     # cut into short pieces
        "/emoji": ["A ", b"\\xf0\\x9f", b"\\x99\\x82"],  # exactly these tokens
        "/forever": ["tick", " tock", ...],           # round and round, with no EOS
    })

The last cue (a key) in the prompt picks the script. A prompt without a cue gets EOS at once.

How it works: every token has a code of 64 signs. One attention head copies the previous token's
code and another the latest cue's. Each MLP neuron is a rule that fires when those codes and the
current token's all match, and writes the next token's code for the output head to read.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.tiny import write_checkpoint
from tests.support.tiny_tokenizer import CHATML, EOS_ID, SPECIAL_TOKENS, byte_level_tokenizer, spell

#: Tokens of their own, as in Qwen's vocabulary.
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TAGS += ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
THINKING_CHATML = CHATML + (
    "{%- if add_generation_prompt and enable_thinking is defined and not enable_thinking %}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}{%- endif %}"
)
CONTEXT_LENGTH = 4096

_WIDTH = 64
_HIDDEN = 6 * _WIDTH
_CURRENT, _PREVIOUS, _CUE, _NEXT, _ONE, _IS_CUE = (
    slice(start, start + _WIDTH) for start in range(0, _HIDDEN, _WIDTH)
)
_MAX_LIKENESS = 0.375


class _Rule(NamedTuple):
    """What must match; None matches anything. The rule that matches most wins."""

    cue: int | None = None
    current: int | None = None
    previous: int | None = None


def scripted_checkpoint(
    path, scripts, *, chat_template=THINKING_CHATML, context_length=CONTEXT_LENGTH, theta=10_000.0
) -> Path:
    """Writes the checkpoint. A cue should be a word that prompts do not hold by chance.

    It is heard for about `theta` / 2 tokens.
    """
    scripts = {cue: _cut(s) if isinstance(s, str) else list(s) for cue, s in scripts.items()}
    pieces = [_as_bytes(piece) for s in scripts.values() for piece in s if piece is not ...]
    tokenizer = byte_level_tokenizer(pieces, phrases=[*TAGS, *scripts])
    vocab = tokenizer["model"]["vocab"]
    rules = {_Rule(): EOS_ID}
    for cue, script in scripts.items():
        rules |= _rules(cue, script, vocab)
    codes = _codes(len(vocab))
    weights = (
        _tables(codes, [vocab[cue] for cue in scripts]) | _attention(theta) | _mlp(rules, codes)
    )
    config = {
        "model_type": "llama",
        "vocab_size": len(vocab),
        "hidden_size": _HIDDEN,
        "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": _WIDTH,
        "max_position_embeddings": context_length,
        "rope_theta": theta,
    }
    weights = {name: values.astype(np.float32) for name, values in weights.items()}
    return write_checkpoint(path, config, weights, tokenizer, chat_template)


def _as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


def _cut(text):
    """Pieces of about four characters, all different. A tag is its own token the first time."""
    pieces = []
    while text:
        tags = tuple(tag for tag in (*TAGS, *SPECIAL_TOKENS) if tag not in pieces)
        size = next((len(tag) for tag in tags if text.startswith(tag)), None)
        size = size or next((at for at in (1, 2, 3) if text.startswith(tags, at)), 4)
        while text[:size] in pieces and size < len(text):
            size += 1
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def _rules(cue, script, vocab):
    ids = [vocab[spell(_as_bytes(piece))] for piece in script if piece is not ...]
    ids += (ids * 2)[:2] if script and script[-1] is ... else [EOS_ID]
    rules = {_Rule(vocab[cue]): ids[0]}
    chain = [vocab["assistant"], vocab[spell(b"\n")], *ids]
    for index in range(1, len(chain) - 1):
        previous, current, following = chain[index - 1 : index + 2]
        if rules.setdefault(_Rule(vocab[cue], current, previous), following) != following:
            raise ValueError(f"{cue!r} has the same two pieces twice in a row; cut it otherwise.")
        # This picks the script up again after a token that the server forced.
        if index > 1:
            rules.setdefault(_Rule(vocab[cue], current), following)
    return rules


def _codes(count):
    random = np.random.RandomState(0)
    codes = np.empty((count, _WIDTH), np.float32)
    found = 0
    while found < count:
        codes[found] = random.randint(2, size=_WIDTH) * 2 - 1
        found += bool((codes[:found] @ codes[found] <= _MAX_LIKENESS * _WIDTH).all())
    return codes


def _tables(codes, cue_ids):
    # Signs only, so that every token has the same norm and quantisation loses nothing.
    embeddings = np.zeros((len(codes), _HIDDEN))
    embeddings[:, _CURRENT] = codes
    embeddings[:, _ONE] = 1
    embeddings[:, _IS_CUE] = -1
    embeddings[cue_ids, _IS_CUE] = 1
    head = np.zeros_like(embeddings)
    head[:, _NEXT] = 0.5 * codes
    return {
        "model.embed_tokens.weight": embeddings,
        "model.layers.0.input_layernorm.weight": np.full(_HIDDEN, np.sqrt(3 / 6)),
        "model.layers.0.post_attention_layernorm.weight": np.full(_HIDDEN, np.sqrt(5 / 6)),
        "model.norm.weight": np.ones(_HIDDEN),
        "lm_head.weight": head,
    }


def _attention(theta):
    half = _WIDTH // 2
    query, key, value = np.zeros((3, 2, _WIDTH, _HIDDEN))
    value[:, :, _CURRENT] = np.eye(_WIDTH)

    # Head 0: a query turned back by one step lines up with the previous token's key.
    step = theta ** (-np.arange(half) / half)
    query[0, :, _ONE] = 200 * np.concatenate([np.cos(step), -np.sin(step)])[:, None] / _WIDTH
    key[0, :half, _ONE] = 1 / _WIDTH

    # Head 1: only cues have a key, and the slowest rotation makes its score fall with distance.
    query[1, [half - 1, -1], _ONE] = 400 / _WIDTH
    key[1, half - 1, _ONE] = key[1, half - 1, _IS_CUE] = 100 / _WIDTH

    output = np.zeros((_HIDDEN, 2 * _WIDTH))
    output[_PREVIOUS, :_WIDTH] = output[_CUE, _WIDTH:] = np.eye(_WIDTH)
    return {
        "model.layers.0.self_attn.q_proj.weight": query.reshape(-1, _HIDDEN),
        "model.layers.0.self_attn.k_proj.weight": key.reshape(-1, _HIDDEN),
        "model.layers.0.self_attn.v_proj.weight": value.reshape(-1, _HIDDEN),
        "model.layers.0.self_attn.o_proj.weight": output,
    }


def _mlp(rules, codes):
    neurons = -(-len(rules) // _WIDTH) * _WIDTH
    gate, up = np.zeros((2, neurons, _HIDDEN))
    down = np.zeros((_HIDDEN, neurons))
    for neuron, (rule, following) in enumerate(rules.items()):
        parts = zip((_CUE, _CURRENT, _PREVIOUS), rule, strict=True)
        conditions = [(part, token) for part, token in parts if token is not None]
        for part, token in conditions:
            gate[neuron, part] = codes[token]
        gate[neuron, _ONE] = (1 - _MAX_LIKENESS) / 2 - len(conditions)
        up[neuron, _ONE] = 1 / _WIDTH
        down[_NEXT, neuron] = 4 ** len(conditions) * codes[following]
    return {
        "model.layers.0.mlp.gate_proj.weight": gate,
        "model.layers.0.mlp.up_proj.weight": up,
        "model.layers.0.mlp.down_proj.weight": down,
    }
