"""All that a decoder needs besides its graph: the manifest, the tokenizer and the templates."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from tokenizers import Tokenizer

from despina.errors import SetupError
from despina.formats.manifest import FORMAT_VERSION, Manifest
from despina.formats.vision import VisionFormat
from despina.protocol.tensors import logits_name
from despina.sources.files import read_json_object
from despina.sources.locate import open_source
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_MODEL_CONFIGS = ("config.json", "generation_config.json", "genai_config.json")


@dataclass(frozen=True)
class GraphFacts:
    """What whoever writes a graph tells the rest of the conversion about it."""

    runner: Literal["paged", "stock", "bls"]
    quantization: str
    context_length: int
    #: Where in the source its tokenizer and config files are looked for, before the root.
    subfolder: str = ""
    vision: VisionFormat | None = None
    long_context_length: int | None = None
    skipped_towers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DecoderFiles:
    manifest: Manifest
    #: What to copy into the decoder's version folder, by its name there.
    files: dict[str, Path]


def tokenizer_source(source: Source, settings: SourceSettings) -> Source:
    if settings.tokenizer is None:
        return source
    return open_source(settings.tokenizer, settings.model_copy(update={"revision": None}))


def tokenizer_files(source: Source, settings: SourceSettings, subfolder: str) -> dict[str, Path]:
    """The tokenizer, its configs and any chat templates."""
    tokenizer_home = tokenizer_source(source, settings)
    files = _find(tokenizer_home, subfolder, (_TOKENIZER, *_TOKENIZER_CONFIGS, *_TEMPLATES))
    if _TOKENIZER not in files:
        raise SetupError(
            f"{tokenizer_home.origin} has no {_TOKENIZER}. Name a hub id or folder that has one "
            "with --tokenizer, or save one with Transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    return files


def describe(
    source: Source, settings: SourceSettings, facts: GraphFacts, model_id: str
) -> DecoderFiles:
    files = tokenizer_files(source, settings, facts.subfolder)
    # A bare graph has no configs, and then the tokenizer's model is the best guide.
    paths = _find(source, facts.subfolder, _MODEL_CONFIGS)
    paths = paths or _find(tokenizer_source(source, settings), facts.subfolder, _MODEL_CONFIGS)
    configs = {name: read_json_object(path) for name, path in paths.items()}
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model_id=model_id,
        source_id=source.name,
        model_type=str(configs.get("config.json", {}).get("model_type", "")),
        runner=facts.runner,
        logits_model=logits_name(model_id),
        quantization=facts.quantization,
        context_length=facts.context_length,
        eos_token_ids=sorted(_model_eos_ids(configs.values()) | _tokenizer_eos_ids(files)),
        generation_config=_generation_config(configs),
        vision=facts.vision,
        long_context_length=facts.long_context_length,
        skipped_towers=facts.skipped_towers,
    )
    return DecoderFiles(manifest, files)


def _find(source: Source, subfolder: str, patterns: Iterable[str]) -> dict[str, Path]:
    """Fetches the matching files. One in `subfolder` hides the root's of the same name."""
    names = {}
    for folder in (PurePosixPath(), PurePosixPath(subfolder)):
        for pattern in patterns:
            for file in map(PurePosixPath, source.files):
                if file.parent == (folder / pattern).parent and file.match(pattern):
                    names[str(file.relative_to(folder))] = str(file)
    root = source.fetch(names.values())
    return {name: root / file for name, file in names.items()}


def _generation_config(configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """ONNX Runtime GenAI has Transformers' keys under `search`, and reads no other file."""
    match configs.get("genai_config.json"):
        case {"search": {"do_sample": True} as search}:
            return dict(search)
    return configs.get("generation_config.json", {})


def _model_eos_ids(configs: Iterable[dict[str, Any]]) -> set[int]:
    found: set[int] = set()
    for config in configs:
        for section in (config, config.get("model"), config.get("text_config")):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            ids = value if isinstance(value, list) else [value]
            found.update(token for token in ids if type(token) is int and token >= 0)
    return found


def _tokenizer_eos_ids(files: dict[str, Path]) -> set[int]:
    """Loading the tokenizer here also keeps a damaged one out of the cache."""
    try:
        tokenizer = Tokenizer.from_file(files[_TOKENIZER]).compile()
    except Exception as error:  # The library raises nothing narrower.
        read_json_object(files[_TOKENIZER])  # Only if that fails too is the file damaged.
        raise SetupError(
            f"{files[_TOKENIZER]} does not load as a tokenizer ({error}). Name a hub id or folder "
            "that has another with --tokenizer."
        ) from error
    found = set()
    for name in files.keys() & _TOKENIZER_CONFIGS:
        token = read_json_object(files[name]).get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str) and (token_id := tokenizer.token_to_id(text)) is not None:
            found.add(token_id)
    return found
