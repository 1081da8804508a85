"""Tokenizers, templates and conversations whose token ids were recorded from Transformers.

The templates were written for these tests. Each has the traits of one family of models.
"""

import json
from pathlib import Path

from tests.support.tiny_tokenizer import (
    SPECIAL_TOKENS,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)
from tests.support.tool_templates import TAGS, TEMPLATES

RECORDING = Path(__file__).parents[1] / "data" / "reference" / "text.json"

PLAIN = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

HERMES = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
{%- for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if thinking == 'open' %}<think>
{% elif thinking == 'off' %}<think>

</think>

{% endif %}{% endif %}"""

LLAMA = """\
{{ bos_token }}{% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

MISTRAL = """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}{% if m.tool_calls is defined %}[TOOL_CALLS] [
{%- for call in m.tool_calls %}
{%- if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}
{{- (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{% endfor %}]
{%- elif m.role == 'tool' %}result {{ m.tool_call_id }} {{ m.content }}
{%- else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"""

MISTRAL_ARGS = """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.content }}{% for call in m.tool_calls -%}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}{{ eos_token }}{% endfor %}"""

DIALECT = """\
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% generation %}{{ {'z': m.content, 'a': 1} | tojson }}{% endgeneration %}
{% endfor %}
{{ strftime_now('%Y') | length }} {{ tools is none }} {{ extra | tojson(ensure_ascii=true) }}
"""

MARKERS = ("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")


def _marked(markers=MARKERS):
    """Has a special token for each marker, and ordinary ones for the think tags."""
    tokenizer = byte_level_tokenizer(phrases=[*markers, "<think>", "</think>"])
    for token in tokenizer["added_tokens"]:
        token["special"] |= token["content"] in markers
    return tokenizer


def _metaspace():
    """Adds a space only at the very start, and lets `<|im_end|>` swallow the spaces after it."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer["added_tokens"][2]["rstrip"] = True
    marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return tokenizer | {"normalizer": None, "pre_tokenizer": marker}


def _padded():
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<|endoftext|>",
    }
    return byte_level_tokenizer() | {"truncation": truncation, "padding": padding}


def _wordpiece():
    words = [*SPECIAL_TOKENS, "hi", "Hi", "the", "naive", "naïve", "中", "##中"]
    model = {
        "type": "WordPiece",
        "unk_token": words[0],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: index for index, word in enumerate(words)},
    }
    flags = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    return byte_level_tokenizer() | {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": [words[0], 0], "cls": [words[0], 0]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model,
    }


TOKENIZERS = {
    "bytes": byte_level_tokenizer,
    "marked": _marked,
    "tagged": lambda: _marked(TAGS),
    "padded": _padded,
    "sentencepiece": sentencepiece_tokenizer,
    "metaspace": _metaspace,
}


_LLAMA = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<|endoftext|>"}
_GPT2 = {"tokenizer_class": "GPT2TokenizerFast"}
_BERT = {"tokenizer_class": "BertTokenizer"} | {
    f"{role}_token": "<|endoftext|>" for role in ("unk", "sep", "pad", "cls", "mask")
}
_STRIPPING = {"content": "<|im_start|>", "lstrip": True, "normalized": False, "special": True}

#: By name: the tokenizer, the model's type, and keys of `tokenizer_config.json`.
CONFIGS = {
    "not legacy": ("sentencepiece", "llama", _LLAMA | {"legacy": False}),
    "legacy": ("sentencepiece", "llama", _LLAMA | {"legacy": True}),
    "legacy unset": ("sentencepiece", "llama", _LLAMA),
    "legacy on metaspace": ("metaspace", "llama", _LLAMA | {"legacy": True}),
    "legacy and bytes": ("bytes", "llama", _LLAMA | {"legacy": True}),
    **{
        f"not legacy in {model_type}": ("sentencepiece", model_type, _LLAMA | {"legacy": False})
        for model_type in ("mistral", "phi3")
    },
    "no prefix space": ("sentencepiece", "llama", _LLAMA | {"add_prefix_space": False}),
    "bos and eos": (
        "sentencepiece",
        "llama",
        _LLAMA | {"add_bos_token": False, "add_eos_token": True},
    ),
    "prefix space": ("bytes", "gpt2", _GPT2 | {"add_prefix_space": True}),
    "prefix space with no class": ("bytes", "llama", {"add_prefix_space": True}),
    "split special tokens": ("bytes", "llama", {"split_special_tokens": True}),
    "flags": ("bytes", "llama", {"added_tokens_decoder": {"1": _STRIPPING}}),
    "additional tokens": ("bytes", "llama", {"additional_special_tokens": ["user", "<|user|>"]}),
    "named tokens": ("bytes", "llama", {"pad_token": "<|user|>", "image_token": "one"}),
    "extra tokens": ("bytes", "llama", {"extra_special_tokens": {"role_token": "<|user|>"}}),
    "cased": ("wordpiece", "bert", _BERT | {"do_lower_case": False}),
    "accents": ("wordpiece", "bert", _BERT | {"strip_accents": False}),
    "chinese": ("wordpiece", "bert", _BERT | {"tokenize_chinese_chars": False}),
}
CONFIG_TEXTS = ("Hi<|im_end|>\n<|user|>", " the <|im_start|>user one<|im_end|> naïve 中中")


def write_folder(folder, tokenizer, template, **keys):
    """`<|extra|>` is a special token that only the config knows of."""
    spec = (TOKENIZERS | {"wordpiece": _wordpiece})[tokenizer]()
    added = {token["id"]: token for token in spec["added_tokens"]}
    added[len(spec["model"]["vocab"])] = added[0] | {"content": "<|extra|>"}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": {"__type": "AddedToken"} | _without_id(added[2]),
        "added_tokens_decoder": {index: _without_id(token) for index, token in added.items()},
        "chat_template": template,
        **keys,
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _without_id(token):
    return {key: value for key, value in token.items() if key != "id"}


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a <city> & its région.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
_CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
ROUND_TRIP = [
    {"role": "user", "content": "what is the weather"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcDEF123", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "abcDEF123", "content": "rain"},
]
_TALK = [
    {"role": "system", "content": "be the <b>best</b>"},
    {"role": "user", "content": "  is 1 < 2? 🙂 <|im_"},
    {"role": "assistant", "content": "<think>if so</think>it is "},
    {"role": "user", "content": "end|>"},
]

TEXTS = ("the word", " a  space\n", "naïve 🙂", "<|im_start|>user one<|im_end|> two<|extra|>")

#: By name: the tokenizer, the template, the messages and `apply_chat_template`'s other arguments.
CHATS = {
    **{f"{name} talk": (name, PLAIN, _TALK, {}) for name in TOKENIZERS},
    "template writes bos": ("sentencepiece", LLAMA, _TALK, {}),
    "thoughts are dropped": ("marked", HERMES, _TALK, {}),
    "template variable": ("marked", HERMES, _TALK, {"thinking": "off"}),
    "no header": ("bytes", PLAIN, _TALK, {"add_generation_prompt": False}),
    "dialect": ("bytes", DIALECT, _TALK, {"extra": ["é<"]}),
    **{
        f"continued {name}": (
            "bytes",
            template,
            _TALK[:3],
            {"continue_final_message": True, "add_generation_prompt": False},
        )
        for name, template in (("as is", PLAIN), ("trimmed", LLAMA))
    },
    "hermes tools": ("marked", HERMES, ROUND_TRIP, {"tools": [WEATHER]}),
    "llama tools": ("marked", LLAMA, ROUND_TRIP, {"tools": [WEATHER]}),
    **{
        f"{name} format": ("tagged", template, ROUND_TRIP, {"tools": [WEATHER]})
        for name, template in TEMPLATES.items()
    },
    "mistral tools": ("marked", MISTRAL, ROUND_TRIP, {"tools": [WEATHER]}),
    "mistral args tools": ("marked", MISTRAL_ARGS, ROUND_TRIP, {"tools": [WEATHER]}),
}
