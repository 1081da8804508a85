"""Puts the parts together: a GGUF model as a checkpoint's small files, and its tensors."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from despina.errors import SetupError
from despina.models.readers.gguf.config import find_family, read_config, read_sampling_defaults
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import Unreadable
from despina.models.readers.gguf.ollama import in_usual_spelling
from despina.models.readers.gguf.pooling import read_module_files, read_pair_template
from despina.models.readers.gguf.tokenizer import GgufVocabulary
from despina.models.readers.gguf.weights import read_tensors
from despina.models.readers.holes import TensorExtent, refuse_holes
from despina.models.readers.tensors import Tensor


class Unpacked(NamedTuple):
    read_tensors: Callable[[], dict[str, Tensor]]
    quantization: str | None
    #: For their shapes and forms only.
    tensors: dict[str, Tensor]


def unpack(stored: GgufFile, folder: Path, with_tokenizer: bool) -> Unpacked:
    """Writes config.json and the other small files into `folder`. Only headers are read."""
    file = in_usual_spelling(stored)
    family = find_family(file)
    with _explained_errors(file.path):
        file.keys.update(family.gguf.defaults | file.keys)
        family.gguf.mend(file.keys)
        config, vocabulary = read_config(file, family), GgufVocabulary(file)
        ends = {"eos_token_id": vocabulary.end_token_ids()}
        files: dict[str, Any] = read_module_files(file) | {
            "config.json": config,
            "generation_config.json": read_sampling_defaults(file) | ends,
        }
        if with_tokenizer:
            files |= vocabulary.files()
            files["tokenizer_config.json"] |= read_pair_template(file)
        tensors = read_tensors(file, family, config)
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = json.dumps(contents) if name.endswith(".json") else contents
        (folder / name).write_text(text, "utf-8")
    if "tokenizer.json" in files:
        try:
            Tokenizer.from_file(folder / "tokenizer.json").compile()
        except Exception as error:  # The library raises nothing narrower.
            raise vocabulary.refusal(f"has a tokenizer that does not load ({error})") from error

    def checked_tensors() -> dict[str, Tensor]:
        _refuse_holes(stored)
        return tensors

    return Unpacked(checked_tensors, file.quantization, tensors)


def _refuse_holes(file: GgufFile) -> None:
    by_part: dict[Path, list[TensorExtent]] = {}
    for name, each in file.tensors.items():
        span = TensorExtent(each.offset, each.offset + each.num_bytes, name, each.shape)
        by_part.setdefault(each.path, []).append(span)
    for path, spans in by_part.items():
        refuse_holes(path, spans)


@contextmanager
def _explained_errors(path: Path) -> Iterator[None]:
    """Any key may be missing from a header, or be of any type. A new download would be the same."""
    try:
        try:
            yield
        except KeyError as error:
            raise Unreadable(f"has no {error}") from error
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise Unreadable(f"has an impossible value in its header ({error})") from error
    except Unreadable as error:
        raise SetupError(f"{path} {error}") from error
