"""Applies `tokenizer_config.json` to `tokenizer.json`, as Transformers does when it loads both.

Transformers ignores `add_bos_token` and `add_eos_token` beside a `tokenizer.json`, so we do too.
"""

from pathlib import Path
from typing import Any

from despina.text.files import read_config

Json = dict[str, Any]

MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")

_BYTE_LEVEL_CLASSES = {"GPT2", "GPTNeoX", "Qwen2", "Qwen3_5", "Roberta"}
_BERT_CLASSES = {"Bert", "DistilBert", "Electra", "MPNet"}
#: For these model types Transformers takes `tokenizer.json` as it is, whatever class is named.
_CLASSLESS_TYPES = (
    "mistral",
    "ministral",
    "mixtral",
    "phi3",
    "phimoe",
    "granite",
    "olmo2",
    "olmo3",
)


def read_tokenizer_config(folder: Path) -> Json:
    config = read_config(folder / "tokenizer_config.json")
    older = read_config(folder / "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(config: Json) -> dict[str, str]:
    """`bos_token` and its kin, which templates use."""
    extra = config.get("extra_special_tokens")
    entries = config | (extra if isinstance(extra, dict) else {})
    return {
        role: content
        for role, entry in entries.items()
        if role.endswith("_token") and (content := _content(entry))
    }


def apply_config(spec: Json, config: Json, model_type: str) -> None:
    """Edits `spec`, the contents of `tokenizer.json`. `model_type` is empty if it is unknown."""
    _add_tokens(spec, config)
    # Older repositories record no model type. Of these types, only Phi-3 needs telling apart.
    is_phi3 = not model_type and any(each["content"] == "<|end|>" for each in spec["added_tokens"])
    if is_phi3 or model_type.startswith(_CLASSLESS_TYPES):
        return
    family = str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    byte_level = _find_step(spec.get("pre_tokenizer"), "ByteLevel")
    if family in ("Llama", "CodeLlama") and not byte_level:
        _mark_spaces(spec, config, is_legacy=family == "Llama" and bool(config.get("legacy")))
    elif family in _BYTE_LEVEL_CLASSES and byte_level:
        byte_level["add_prefix_space"] = bool(config.get("add_prefix_space"))
    elif family in _BERT_CLASSES and (bert := _find_step(spec.get("normalizer"), "BertNormalizer")):
        bert["lowercase"] = config.get("do_lower_case", True)
        bert["strip_accents"] = config.get("strip_accents")
        bert["handle_chinese_chars"] = config.get("tokenize_chinese_chars", True)


def _mark_spaces(spec: Json, config: Json, is_legacy: bool) -> None:
    """SentencePiece puts a space before the text, and a legacy one after each added token too."""
    scheme = "always" if is_legacy else "first"
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    spec["normalizer"], spec["pre_tokenizer"] = None, marker
    spec["decoder"] = {"type": "Sequence", "decoders": decoders}


def _add_tokens(spec: Json, config: Json) -> None:
    """The config's flags win over those of `tokenizer.json`, and its new tokens come last."""
    tokens = {token["content"]: token for token in spec.get("added_tokens", [])}
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda row: int(row[0]))
    wanted = {entry["content"]: entry for _, entry in listed}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    named = named_tokens(config)
    for entry in [*named.values(), *(extra if isinstance(extra, list) else [])]:
        if (content := _content(entry)) and content not in tokens:
            wanted.setdefault(content, {"special": True})

    vocab = spec["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {row[0]: i for i, row in enumerate(vocab)}
    next_id = max([len(ids), *(token["id"] + 1 for token in tokens.values())])
    for content, entry in wanted.items():
        token_id = tokens[content]["id"] if content in tokens else ids.get(content, next_id)
        next_id += token_id == next_id
        flags = {flag: bool(entry.get(flag)) for flag in (*MATCHING_FLAGS, "special")}
        flags["special"] |= tokens.get(content, {}).get("special", False)
        tokens[content] = {"id": token_id, "content": content, **flags}
    spec["added_tokens"] = list(tokens.values())


def _content(entry: Any) -> str | None:
    match entry:
        case str(content) | {"content": str(content)}:
            return content
    return None


def _find_step(step: Json | None, kind: str) -> Json | None:
    if step is None or step["type"] == kind:
        return step
    members = step.get("pretokenizers") or step.get("normalizers") or []
    return next(filter(None, (_find_step(member, kind) for member in members)), None)
