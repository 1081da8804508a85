"""A tiny random Whisper, sounds to give it, and what Transformers made of them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support.tiny import random_weights, write_checkpoint
from tests.support.tiny_tokenizer import byte_level_tokenizer

RECORDING = Path(__file__).parents[1] / "data/reference/speech.json"
RATE = 16_000
#: Of a window's features and its encoder's rows, those that are recorded.
SAMPLE = np.s_[::9, 1::333]

_LANGUAGES = ("en", "de", "fr")
_MARKERS = (
    *("endoftext", "startoftranscript", *_LANGUAGES, "translate", "transcribe"),
    *("startoflm", "startofprev", "nocaptions", "notimestamps"),
)
_WIDTH, _INNER, _LAYERS, _MEL_BINS, _TEXT_POSITIONS = 64, 128, 2, 80, 40
#: Sharp attention, strong embeddings and weak biases make a reply vary, and depend on the sound.
_GAINS = {"bias": 0.3, "encoder_attn.q": 4, "embed_positions": 8, "embed_tokens": 6, "conv": 2}


def tiny_whisper_checkpoint(path, is_multilingual=True, **changes):
    """As in the first published ones, its tokenizer has no timestamps."""
    tokenizer = byte_level_tokenizer()
    vocab = tokenizer["model"]["vocab"]
    # Whisper's end of text comes after all the words, and not first.
    vocab["<|unused|>"] = vocab.pop("<|endoftext|>")
    tokenizer["added_tokens"][0]["content"] = "<|unused|>"
    ids = {}
    for name in _MARKERS:
        ids[name] = vocab[f"<|{name}|>"] = len(vocab)
        added = {"id": ids[name], "content": f"<|{name}|>"}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    config = {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": len(vocab) + 1501,
        "d_model": _WIDTH,
        "tie_word_embeddings": False,
        "max_target_positions": _TEXT_POSITIONS,
        **{f"{part}_layers": _LAYERS for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": _INNER for part in ("encoder", "decoder")},
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 4,
        **ends,
    }
    weights = _weights(config["vocab_size"], len(vocab))
    folder = write_checkpoint(path, config | changes, weights, tokenizer, None)
    generation = {
        **ends,
        "max_length": _TEXT_POSITIONS,
        "is_multilingual": is_multilingual,
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_initial_timestamp_index": 50,
        "begin_suppress_tokens": [vocab["Ġ"], ids["endoftext"]],
        "suppress_tokens": [*range(35), *range(ids["startoftranscript"], ids["notimestamps"])],
    }
    if is_multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": ids[code] for code in _LANGUAGES}
        generation["task_to_id"] = {task: ids[task] for task in ("translate", "transcribe")}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def _weights(vocab_size, first_timestamp):
    square = (_WIDTH, _WIDTH)
    modules = {"encoder.conv1": (_WIDTH, _MEL_BINS, 3), "encoder.conv2": (*square, 3)}
    for part, attentions in (("encoder", ["self"]), ("decoder", ["self", "encoder"])):
        layer = {"fc1": (_INNER, _WIDTH), "fc2": (_WIDTH, _INNER), "final_layer_norm": (_WIDTH,)}
        for kind in attentions:
            layer |= {f"{kind}_attn.{name}_proj": square for name in ("q", "k", "v", "out")}
            layer[f"{kind}_attn_layer_norm"] = (_WIDTH,)
        modules[f"{part}.layer_norm"] = (_WIDTH,)
        modules |= {f"{part}.layers.{i}.{n}": s for i in range(_LAYERS) for n, s in layer.items()}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items() if "k_proj" not in name}
    shapes["encoder.embed_positions.weight"] = (1500, _WIDTH)
    shapes["decoder.embed_positions.weight"] = (_TEXT_POSITIONS, _WIDTH)
    shapes["decoder.embed_tokens.weight"] = (vocab_size, _WIDTH)
    weights = {}
    for name, shape in shapes.items():
        rows = shape if len(shape) < 3 else (shape[0], shape[1] * shape[2])
        values = random_weights(name, rows, "llama", 0).reshape(shape)
        gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
        weights[f"model.{name}"] = (gain * values).astype(np.float32)
    table = random_weights("lm_head", (vocab_size, _WIDTH), "llama", 0).astype(np.float32)
    table[130:259] *= 0.1  # Bytes that are no characters.
    table[first_timestamp:] *= 0.3
    return weights | {"proj_out.weight": table}


def chirps(seconds, seed=0, rate=RATE):
    """Gliding tones over a little noise, as 16-bit samples."""
    random, time = np.random.RandomState(seed), np.arange(round(seconds * rate)) / rate
    wave = 0.001 * random.standard_normal(len(time))
    for hertz, wobble, swell in random.uniform([100, 0.2, 0.1], [3000, 3, 2], (4, 3)):
        phase = 2 * np.pi * hertz * time + 80 * np.sin(wobble * time)
        wave += 0.2 * np.sin(phase) * np.sin(swell * time) ** 2
    return np.round(wave * 2**15).astype(np.int16)


@dataclass(frozen=True)
class Case:
    seconds: float
    #: As `Hearing` has them.
    hearing: dict = field(default_factory=dict)
    prompt: str = ""

    @property
    def samples(self):
        return chirps(self.seconds, seed=round(self.seconds))


CASES = {
    "plain": Case(3.21),
    "translated": Case(30, {"language": "fr", "task": "translate"}),
    "prompted": Case(7, {"language": "de"}, "the word of <|en|>"),
    "long": Case(71.037, {"timestamps": True}),
}


def recorded():
    return json.loads(RECORDING.read_text())
