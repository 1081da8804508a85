"""`LLM`: a model in the caller's own process, on the engine that a server runs."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from despina import convert
from despina.cli.commands import PYTHON_API
from despina.cli.layers import Given, interpret, validate
from despina.convert import store
from despina.convert.repository import PreparedModel, with_stored_settings
from despina.embedding.offline import Classification, OfflineEmbedder
from despina.errors import invalid, refusing_invalid
from despina.formats.tasks import Task
from despina.protocol.direct_options import read_options
from despina.protocol.speech import Audio, Hearing
from despina.serving.offline import CompletionOutput, OfflineDecoder, RequestOutput, Transcript
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.manager.preparation import with_draft_model

Prompt = str | Sequence[int]
File = str | PathLike[str] | bytes
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model with no server. Several threads may use one at once.

    `settings` are the download and decoder options of `despina serve`, such as `max_model_len`.
    """

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        given = {
            name: Given(fspath(value) if isinstance(value, PathLike) else value, name, Path.cwd())
            for name, value in settings.items()
            if value is not None
        }
        values = interpret(PYTHON_API, given)
        source, asked = validate(SourceSettings, values), validate(DecoderSettings, values)
        prepared = convert.prepare(fspath(model), source, must_fit=True)
        self._name, self._task = fspath(model), prepared.manifest.task
        asked.check_read_by(self._task, self._name)
        decoder = with_stored_settings(prepared, with_draft_model(asked, source))
        with ExitStack() as cleanup:
            for folder in filter(None, [prepared.folder, decoder.spec_model]):
                cleanup.enter_context(store.hold(Path(folder)))
            self._model: OfflineDecoder | OfflineEmbedder | None = (
                OfflineDecoder(prepared.folder, decoder)
                if isinstance(prepared, PreparedModel)
                else OfflineEmbedder(prepared.folder, decoder)
            )
            cleanup.callback(self._model.close)
            # It also runs when Python exits, which must not happen in the middle of a step.
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> list[RequestOutput]:
        """Continues one prompt or many, each a text or a list of token ids."""
        return self._complete("prompt", _several(prompts, of=(int, np.integer)), options)

    def chat(
        self, messages: Conversation | Iterable[Conversation], **options: Any
    ) -> list[RequestOutput]:
        """Answers one conversation or many, each a list of OpenAI's messages."""
        return self._complete("messages", _several(messages, of=(Mapping,)), options)

    def stream(self, prompt: Prompt | Conversation, **options: Any) -> Iterator[CompletionOutput]:
        """The pieces of one reply, as they are written. Leaving the loop stops it."""
        match _several(prompt, of=(int, np.integer, Mapping)):
            case [[Mapping(), *_] as messages]:
                fields = {"messages": messages}
            case [text_or_ids] if not isinstance(text_or_ids, Mapping):
                fields = {"prompt": text_or_ids}
            case _:
                raise invalid("stream takes one text, list of token ids or conversation.")
        yield from self._decoder.stream(fields, read_options(options))

    def transcribe(
        self, files: File | Iterable[File], prompt: str = "", **options: Any
    ) -> list[Transcript]:
        """Writes down one recording or many, each a file's path or its bytes."""
        decoder = self._model_for(Task.TRANSCRIBE)
        assert isinstance(decoder, OfflineDecoder)
        own = {name: options.pop(name) for name in Hearing.model_fields if name in options}
        with refusing_invalid():
            hearing = dict(Hearing(**own))
        recordings = (
            Audio(data=each if isinstance(each, bytes) else Path(each).read_bytes(), **hearing)
            for each in ([files] if isinstance(files, str | bytes | PathLike) else files)
        )
        return decoder.transcribe(recordings, prompt, read_options(options))

    def embed(self, texts: Prompt | Iterable[Prompt], **options: Any) -> NDArray[np.float32]:
        """One row for each text, or list of token ids."""
        return self._embedder(Task.EMBED).embed(_several(texts, of=(int, np.integer)), **options)

    def score(
        self, queries: str | Iterable[str], documents: str | Iterable[str], **options: Any
    ) -> NDArray[np.float32]:
        """How well each document answers the one query, or its own."""
        embedder = self._embedder(Task.SCORE, Task.EMBED)
        return embedder.score(_several(queries, of=()), _several(documents, of=()), **options)

    def classify(self, texts: Prompt | Iterable[Prompt], **options: Any) -> list[Classification]:
        """Each text's likeliest label, and the probability of every label."""
        embedder = self._embedder(Task.CLASSIFY, Task.SCORE)
        return embedder.classify(_several(texts, of=(int, np.integer)), **options)

    def close(self) -> None:
        """Frees the model. A `with` block calls it at its end."""
        self._close()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(
        self, field: str, inputs: list[Any], options: dict[str, Any]
    ) -> list[RequestOutput]:
        return self._decoder.complete([{field: each} for each in inputs], read_options(options))

    @property
    def _decoder(self) -> OfflineDecoder:
        decoder = self._model_for(Task.GENERATE)
        assert isinstance(decoder, OfflineDecoder)
        return decoder

    def _embedder(self, *tasks: Task) -> OfflineEmbedder:
        embedder = self._model_for(*tasks)
        assert isinstance(embedder, OfflineEmbedder)
        return embedder

    def _model_for(self, *tasks: Task) -> OfflineDecoder | OfflineEmbedder:
        if self._model is None:
            raise invalid("This LLM has been closed.")
        if self._task not in tasks:
            raise invalid(f"{self._name} is {self._task.noun}, and this needs {tasks[0].noun}.")
        return self._model


def _several(given: Any, of: tuple[type, ...]) -> list[Any]:
    """`of` is what a single input is made of."""
    inputs = [given] if isinstance(given, str | Mapping) else list(given)
    return [inputs] if inputs and isinstance(inputs[0], of) else inputs
