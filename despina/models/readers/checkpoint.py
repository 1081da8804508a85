"""Chooses the reader for a source, so that what follows need not know the kind of file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from despina.models.readers import safetensors
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.projector import add_projector
from despina.models.readers.gguf.unpacking import unpack
from despina.models.readers.quantized import read_scheme
from despina.models.readers.tensors import Tensor
from despina.sources.gguf import GgufSource
from despina.sources.source import FolderSource, Source


class Checkpoint(NamedTuple):
    #: Has config.json, the tokenizer and the other small files.
    source: Source
    #: What it is called, if the weights come quantised.
    quantization: str | None
    #: Downloads the weights, if that has not been done.
    read_tensors: Callable[[], Mapping[str, Tensor]]
    #: A GGUF header gives their shapes and forms before the download.
    listed_tensors: Mapping[str, Tensor] | None = None


@contextmanager
def open_checkpoint(source: Source, with_tokenizer: bool) -> Iterator[Checkpoint]:
    if isinstance(source, GgufSource):
        file = GgufFile.read([*map(source.peek, source.parts)])
        file.keys.update(source.key_overrides)
        with TemporaryDirectory() as folder:
            unpacked = unpack(file, Path(folder), with_tokenizer)
            projector = source.peek(source.projector) if source.projector else None
            tower = add_projector(projector, file, Path(folder))

            def read_tensors() -> Mapping[str, Tensor]:
                source.fetch(source.files if tower else source.parts)
                return unpacked.read_tensors() | tower

            small_files = FolderSource(Path(folder))
            small_files.name, small_files.origin = source.name, source.origin
            listed = unpacked.tensors | tower
            yield Checkpoint(small_files, unpacked.quantization, read_tensors, listed)
    elif scheme := read_scheme(source):
        yield Checkpoint(
            source, scheme.name, lambda: scheme.unpack(safetensors.read_tensors(source))
        )
    else:
        yield Checkpoint(source, None, lambda: safetensors.read_tensors(source))
