"""Small tokenizers in the two styles that real models use, written as plain JSON."""

import json

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_ID = 2

CHATML = (
    "{%- if tools %}{{ '<|im_start|>system\\nTools:\\n' }}"
    "{%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{%- endfor %}"
    '{{ \'Call one as <tool_call>\\n{"name": ..., "arguments": ...}\\n</tool_call>\' }}'
    "{{ '<|im_end|>\\n' }}{%- endif %}"
    "{%- for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}"
    "{%- for call in message.tool_calls or [] %}"
    '{{ \'<tool_call>\\n{"name": "\' + call.function.name + \'", "arguments": \' }}'
    "{{ call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}"
    "{%- endfor %}{{ '<|im_end|>\\n' }}{%- endfor %}"
    "{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{%- endif %}"
)

_COMMON_WORDS = (
    "the of and to in is that it was for on are as with they at be this from have one had by "
    "word but not what all were when we there can an your which their said if do will each"
)
_WORDS = ("assistant", "user", "system", *(f" {word}" for word in _COMMON_WORDS.split()))

_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
_BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN_BYTES)
}


def spell(piece: bytes) -> str:
    """A piece as a byte-level vocabulary writes it."""
    return "".join(_BYTE_LETTERS[byte] for byte in piece)


def byte_level_tokenizer(pieces=(), phrases=()) -> dict:
    """Ids 0 to 2 are special, 3 to 258 are the bytes, and some English words follow.

    `pieces` are byte strings that a model can emit but no text encodes to. `phrases` are
    ordinary added tokens, which are found anywhere in a text.
    """
    words, merges = _merges([spell(word.encode()) for word in _WORDS])
    letters = [spell(bytes([byte])) for byte in range(256)]
    tokens = [*SPECIAL_TOKENS, *letters, *words, *map(spell, pieces), *phrases]
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return _tokenizer(vocab, merges, phrases, byte_fallback=False) | {
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }


def sentencepiece_tokenizer() -> dict:
    """Llama 2's style: a marker for spaces, one added in front, byte fallback and a BOS."""
    words, merges = _merges([word.replace(" ", "▁") for word in _WORDS])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*SPECIAL_TOKENS, *fallback, "▁", *"abcdefghijklmnopqrstuvwxyz.,", *words]
    vocab = {token: index for index, token in enumerate(tokens)}
    bos = SPECIAL_TOKENS[0]
    first = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return _tokenizer(vocab, merges, (), byte_fallback=True) | {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": [*first, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [0], "tokens": [bos]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }


def write_tokenizer(folder, tokenizer, chat_template) -> None:
    config = {"bos_token": SPECIAL_TOKENS[0], "eos_token": SPECIAL_TOKENS[EOS_ID]}
    if chat_template is not None:
        config["chat_template"] = chat_template
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _merges(words):
    """Each word is built up a letter at a time. Returns the new tokens and their merges."""
    steps = {
        word[:end]: [word[: end - 1], word[end - 1]]
        for word in words
        for end in range(2, len(word) + 1)
    }
    return list(steps), list(steps.values())


def _tokenizer(vocab, merges, phrases, byte_fallback):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": token in SPECIAL_TOKENS, **flags}
            for token in (*SPECIAL_TOKENS, *phrases)
        ],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "model": {"type": "BPE", "byte_fallback": byte_fallback, "vocab": vocab, "merges": merges},
    }
