"""An encoder's tokenizer, and the way in which it joins a query and a document."""

import json
import logging
import re
import shutil
from pathlib import Path

from despina.convert.description import tokenizer_files, tokenizer_source
from despina.convert.embedding.modules import Recipe
from despina.errors import SetupError
from despina.formats.embedding import PairFormat
from despina.models.config import Config
from despina.sources.settings import SourceSettings
from despina.sources.source import Source
from despina.text.files import read_text
from despina.text.template import Template, find_templates
from despina.text.tokenizer import Tokenizer, any_of

_log = logging.getLogger(__name__)

_TOKENIZER, _VOCABULARY = "tokenizer.json", "vocab.txt"
_WORDPIECE_CLASS = re.compile(r"(Distil)?BertTokenizer(Fast)?")
_BERT_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
#: For each role's text, while a template is rendered.
_STAND_INS = {"query": "\ue000", "document": "\ue001", "user": "\ue002"}
_ANY_STAND_IN = any_of(_STAND_INS.values())


def write_tokenizer(
    source: Source, settings: SourceSettings, subfolder: str, model_type: str, folder: Path
) -> Tokenizer:
    home = tokenizer_source(source, settings)
    if not {_TOKENIZER, f"{subfolder}/{_TOKENIZER}"} & set(home.files) and _is_wordpiece(home):
        config = home.read_json("tokenizer_config.json") | {"tokenizer_class": "BertTokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / _TOKENIZER).write_text(json.dumps(_wordpiece(read_text(home.path(_VOCABULARY)))))
    else:
        for name, original in tokenizer_files(source, settings, subfolder).items():
            if "/" not in name:
                shutil.copyfile(original, folder / name)
    return Tokenizer.load(folder, model_type)


def _is_wordpiece(home: Source) -> bool:
    """Other tokenizers have a vocab.txt too, and split words by rules of their own."""
    named = home.read_json("tokenizer_config.json").get("tokenizer_class") or "BertTokenizer"
    if _VOCABULARY not in home.files or not _WORDPIECE_CLASS.fullmatch(str(named)):
        return False
    return set(_BERT_TOKENS) <= set(read_text(home.path(_VOCABULARY)).split("\n"))


def _wordpiece(vocabulary: str) -> dict[str, object]:
    """The tokenizer.json of a BERT that was published before there was such a file."""
    ids = {token: index for index, token in enumerate(vocabulary.removesuffix("\n").split("\n"))}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags} for token in _BERT_TOKENS
        ],
        # Its other keys are tokenizer_config.json's to give.
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def turn_format(folder: Path, tokenizer: Tokenizer, recipe: Recipe, origin: str) -> PairFormat:
    """For an embedding model that was trained on texts inside its chat template."""
    if template := find_templates(folder, None).get("default"):
        return _prompted(template, ["user"], tokenizer, recipe, origin)
    raise SetupError(
        f"{origin} reads each text as a chat message, but has no chat template. Name a model that "
        "has its template with --tokenizer."
    )


def pair_format(
    folder: Path, tokenizer: Tokenizer, config: Config, recipe: Recipe, origin: str
) -> PairFormat:
    """By the model's template if that has a place for each text, else by its tokenizer's rule."""
    template = find_templates(folder, None).get("default")
    # Whoever sets vLLM's key has clients that send the prompt themselves, as vLLM needs them to.
    is_ours_to_prompt = not config.get("classifier_from_token")
    if template and is_ours_to_prompt and {"query", "document"} <= template.keywords:
        return _prompted(template, ["query", "document"], tokenizer, recipe, origin)
    if template:
        _log.info(
            "%s gets no prompt around a query and a document. Send any that it needs.", origin
        )
    first, second = (tokenizer.encode(word, add_special_tokens=False) for word in ("a", "b"))
    ids, types = tokenizer.encode_pair("a", "b")
    start = _find(first, ids)
    middle = start + len(first)
    end = middle + _find(second, ids[middle:])
    return PairFormat(
        opening=ids[:start],
        middle=ids[middle:end],
        closing=ids[end + len(second) :],
        second_type=types[end] if config.get("type_vocab_size") != 1 else 0,
    )


def _find(part: list[int], whole: list[int]) -> int:
    return next(at for at in range(len(whole) + 1) if whole[at : at + len(part)] == part)


def _prompted(
    template: Template, roles: list[str], tokenizer: Tokenizer, recipe: Recipe, origin: str
) -> PairFormat:
    turns = {"system": recipe.prefix} | {role: _STAND_INS[role] for role in roles}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    prompt = template.render(
        {"messages": messages, **tokenizer.named_tokens, **recipe.template_variables}
    )
    pieces = _ANY_STAND_IN.split(prompt)
    between = "".join(pieces[2:-1:2])
    is_in_order = pieces[1::2] == [turns[role] for role in roles]
    if not is_in_order or len(tokenizer.split_at_special_tokens(between)) > 1:
        raise SetupError(
            f"The chat template of {origin} must show the {' and then the '.join(roles)} message "
            "once, with no special token between two texts. Give another with --tokenizer."
        )
    *opening, lead = tokenizer.split_at_special_tokens(pieces[0])
    return PairFormat(
        opening=tokenizer.encode("".join(opening), add_special_tokens=False),
        closing=tokenizer.encode(pieces[-1], add_special_tokens=False),
        prompt=(lead, between),
    )
