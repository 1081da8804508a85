"""The tokenizer and chat templates in a GGUF file, as Transformers would save them."""

import base64
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gguf import TokenType

from despina.errors import SetupError, quoted
from despina.models.readers.gguf.file import GgufFile

Json = dict[str, Any]

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)


def _words(numbers: str, letters: str = r"\p{L}", marks: str = _MARKS) -> str:
    return rf"{_ENDINGS}|{_LEAD}{letters}+|{numbers}|{marks}[\r\n]*|{_SPACES}"


def _cased_words(numbers: str, ending: str = "") -> str:
    return "|".join(
        [*(word + ending for word in _CASED_WORDS), numbers, rf"{_MARKS}[\r\n/]*", _SPACES]
    )


class _PreTokenizer(NamedTuple):
    """What a file says only by a name."""

    #: Matches each word. None is GPT-2's pattern.
    pattern: str | None = None
    splits_digits: bool = False
    composes_accents: bool = False
    #: Whether a word that is in the vocabulary is taken whole, whatever the merges would give.
    ignores_merges: bool = False
    #: Unless the file says otherwise.
    adds_bos: bool = False
    #: What these match is cut out first, in this order.
    first_patterns: tuple[str, ...] = ()


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        # Granite 3's files name Refact's, though only Refact itself splits digits.
        "gpt-2 phi-2 refact granite-docling": _PreTokenizer(),
        "olmo mpt": _PreTokenizer(composes_accents=True),
        "smollm starcoder": _PreTokenizer(splits_digits=True),
        "dbrx": _PreTokenizer(_words(_DIGITS)),
        "smaug-bpe glm4": _PreTokenizer(_words(_DIGITS), ignores_merges=True),
        "llama-bpe llama3 llama-v3 lfm2": _PreTokenizer(
            _words(_DIGITS), ignores_merges=True, adds_bos=True
        ),
        "qwen2 deepseek-r1-qwen": _PreTokenizer(_words(_DIGIT), composes_accents=True),
        "deepseek-v3": _PreTokenizer(_DEEPSEEK_WORDS, first_patterns=(_DIGITS, _HAN_AND_KANA)),
        "qwen35": _PreTokenizer(
            _words(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+"), composes_accents=True
        ),
        "tekken pixtral": _PreTokenizer(_cased_words(_DIGIT), ignores_merges=True, adds_bos=True),
        "gpt-4o": _PreTokenizer(_cased_words(_DIGITS, f"{_ENDINGS}?"), ignores_merges=True),
    }.items()
    for name in names.split()
}

_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_NOT_PIECES = (TokenType.UNUSED, TokenType.CONTROL, TokenType.USER_DEFINED)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
#: A file has room for fewer ends than generation_config.json may list, so some go by their names.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
#: As <start_of_turn> or <|turn>.
_MARKER = re.compile(r"<\|?[a-z_]{3,}\|?>")
_SPACE = "▁"
#: Longer pieces are not cut at every place to find their merges.
_MAX_PIECE_CHARS = 256


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._path = file.path
        self._keys = {
            key.removeprefix("tokenizer.").removeprefix("ggml."): value
            for key, value in file.keys.items()
            if key.startswith("tokenizer.")
        }
        tokens = self._keys.get("tokens", [])
        types = self._keys.get("token_type", [TokenType.NORMAL] * len(tokens))
        # Many exports of Gemma call its template's markers ordinary tokens, which would be split.
        markers = set(_MARKER.findall(self._keys.get("chat_template", "")))
        rows = [
            (token, TokenType.CONTROL if kind == TokenType.NORMAL and token in markers else kind)
            for token, kind in zip(tokens, types, strict=True)
        ]
        # llama.cpp pads the vocabulary to the size of the embeddings, and Ollama adds past it.
        embeddings = file.tensors.get("token_embd.weight")
        size = embeddings.shape[0] if embeddings else len(rows)
        while rows and rows[-1][1] in ((TokenType.UNUSED,) if len(rows) <= size else _NOT_PIECES):
            rows.pop()
        self._tokens: list[str] = [token for token, _ in rows]
        self._added = {
            index: kind in _SPECIAL_TYPES
            for index, (_, kind) in enumerate(rows)
            if kind in (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
        }

    def end_token_ids(self) -> list[int]:
        named = {self._tokens[index]: index for index in self._added}
        if "<|return|>" in named:  # In gpt-oss, that one only ends a part of a reply.
            named.pop("<|end|>", None)
        listed = [self._keys.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
        listed += self._keys.get("eos_token_ids", [])
        return sorted({each for each in [*listed, *map(named.get, _ENDS)] if each is not None})

    def files(self) -> dict[str, Any]:
        """The contents of each, by its name."""
        if self._keys.get("model") == "bert":
            return self._wordpiece()
        return {"tokenizer.json": self.tokenizer(), "tokenizer_config.json": self._config()}

    def _config(self) -> Json:
        config: Json = {f"{role}_token": self._token(key) for role, key in _ROLES.items()}
        names = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
        templates = [
            {"name": name, "template": self._keys[key]}
            for name, key in names.items()
            if key in self._keys
        ]
        return config | {"chat_template": templates} if templates else config

    def tokenizer(self) -> Json:
        """The contents of tokenizer.json."""
        if not self._tokens:
            raise self.refusal("has no vocabulary")
        match kind := self._keys.get("model"):
            case "gpt2":
                return self._byte_level(self._pre_tokenizer())
            case "llama":
                return self._sentencepiece(list(self._merges_by_score()))
            case "t5":
                return self._unigram()
            case "gemma4":
                return self._sentencepiece(self._stored_merges())
        raise self._unknown("tokenizer", kind)

    def _pre_tokenizer(self) -> _PreTokenizer:
        if (name := self._keys.get("pre")) not in _PRE_TOKENIZERS:
            raise self._unknown("pre-tokenizer", name)
        return _PRE_TOKENIZERS[name]

    def _unknown(self, what: str, name: object) -> SetupError:
        problem = f"has the unknown {what} {quoted(str(name))}" if name else f"names no {what}"
        return self.refusal(f"{problem}, so text could be split wrongly")

    def refusal(self, problem: str) -> SetupError:
        return SetupError(
            f"{self._path} {problem}. Name the original model's hub id or folder with --tokenizer."
        )

    def _list(self, key: str) -> list[Any]:
        if key not in self._keys:
            raise self.refusal(f"has no {key} for its tokenizer")
        return list(self._keys[key])

    def _byte_level(self, pre: _PreTokenizer) -> Json:
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[Json] = [byte_level | {"use_regex": pre.pattern is None}]
        for pattern in filter(None, (*pre.first_patterns, pre.pattern)):
            split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            steps.insert(-1, {"type": "Split", **split})
        if pre.splits_digits:
            steps.insert(0, {"type": "Digits", "individual_digits": True})
        model = {"merges": self._stored_merges(), "ignore_merges": pre.ignores_merges}
        return self._common(model, pre.adds_bos) | {
            "normalizer": {"type": "NFC"} if pre.composes_accents else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
        }

    def _sentencepiece(self, merges: list[tuple[str, str]]) -> Json:
        normalizers: list[Json] = [_replace(" ", _SPACE)]
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._keys.get("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"merges": merges, "byte_fallback": True, "fuse_unk": True}
        spec = self._common(model | {"unk_token": self._token("unknown")}, adds_bos=True)
        if self._keys.get("markers_take_spaces"):
            for token in spec["added_tokens"]:
                token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
        return spec | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _wordpiece(self) -> dict[str, Any]:
        """The file marks the pieces that begin a word, and BERT those that do not."""
        pieces = []
        for token in self._tokens:
            if token.startswith(_SPACE) and token != _SPACE:
                pieces.append(token[1:])
            else:
                pieces.append(token if token[:1] + token[-1:] == "[]" else f"##{token}")
        # Older files do not say whether the model knows capitals.
        is_lower = not any(
            piece.isalpha() and piece.istitle() and piece.isascii() for piece in pieces
        )
        config = {
            "do_lower_case": self._keys.get("normalizer.lowercase", is_lower),
            "strip_accents": self._keys.get("normalizer.strip_accents"),
        }
        return {"vocab.txt": "\n".join(pieces), "tokenizer_config.json": config}

    def _unigram(self) -> Json:
        """XLM-R's. A file need not say which its special tokens are."""
        table = self._list("precompiled_charsmap")
        # Some of Ollama's files have the table in base64, as a list of letters.
        is_text = isinstance(table[0], str)
        text = (
            "".join(table) if is_text else base64.b64encode(bytes(x % 256 for x in table)).decode()
        )
        prepend = "always" if self._keys.get("add_space_prefix", True) else "never"
        spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": prepend}
        bos, eos, unknown = ([x, self._tokens.index(x)] for x in ("<s>", "</s>", "<unk>"))
        return self._common({}, adds_bos=True) | {
            "model": {
                "type": "Unigram",
                "unk_id": unknown[1],
                "vocab": list(zip(self._tokens, self._list("scores"), strict=False)),
            },
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": text},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
            },
            "post_processor": {"type": "RobertaProcessing", "cls": bos, "sep": eos},
            "decoder": spaces,
        }

    def _common(self, model: Json, adds_bos: bool) -> Json:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "version": "1.0",
            "model": {"type": "BPE", "vocab": self._ids(), **model},
            "added_tokens": [
                {"id": index, "content": self._tokens[index], "special": is_special, **flags}
                for index, is_special in self._added.items()
            ],
            "post_processor": self._post_processor(adds_bos),
        }

    def _post_processor(self, adds_bos: bool) -> Json | None:
        ends = {
            role: token
            for role, default in (("bos", adds_bos), ("eos", False))
            if self._keys.get(f"add_{role}_token", default) and (token := self._token(role))
        }
        pieces = {role: [{"SpecialToken": {"id": role, "type_id": 0}}] for role in ends}

        def wrapped(sequence: str) -> list[Json]:
            text = {"Sequence": {"id": sequence, "type_id": 0}}
            return [*pieces.get("bos", []), text, *pieces.get("eos", [])]

        return {
            "type": "TemplateProcessing",
            "single": wrapped("A"),
            "pair": wrapped("A") + wrapped("B"),
            "special_tokens": {
                role: {"id": role, "ids": [self._keys[f"{role}_token_id"]], "tokens": [token]}
                for role, token in ends.items()
            },
        }

    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._tokens)}

    def _token(self, role: str) -> str | None:
        index = self._keys.get(f"{role}_token_id", -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def _stored_merges(self) -> list[tuple[str, str]]:
        return [(left, right) for left, right in (each.split(" ") for each in self._list("merges"))]

    def _merges_by_score(self) -> Iterator[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the highest score."""
        scores = self._list("scores")
        pieces = {token: index for token, index in self._ids().items() if index not in self._added}
        for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]]):
            cuts = ((piece[:at], piece[at:]) for at in range(1, min(len(piece), _MAX_PIECE_CHARS)))
            pairs = [(left, right) for left, right in cuts if left in pieces and right in pieces]
            yield from sorted(pairs, key=lambda pair: (pieces[pair[0]], pieces[pair[1]]))


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
