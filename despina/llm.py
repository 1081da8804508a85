"""`LLM`: a model in the caller's own process, on the engine that a server runs."""

import base64
import queue
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from despina import convert
from despina.cli.commands import PYTHON_API
from despina.cli.layers import Given, interpret, validate
from despina.convert.repository import PreparedModel
from despina.convert.templates import stored_parameters
from despina.embedding.embedder import Embedder, open_embedder
from despina.errors import RequestError, explain, invalid
from despina.formats.tasks import Task
from despina.protocol import calls
from despina.protocol.events import Event, Failed, Reply
from despina.protocol.limits import MAX_EMBEDDED_INPUTS
from despina.protocol.options import GenerationOptions
from despina.protocol.replies import Embeddings
from despina.serving.offline import OfflineDecoder, RequestOutput
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.manager.preparation import with_draft_model

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

#: Few enough that texts of any length stay within the limits of one call.
_TEXTS_PER_CALL = MAX_EMBEDDED_INPUTS // 64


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
        decoder = _over_stored(prepared.folder, with_draft_model(asked, source))
        self._model: OfflineDecoder | Embedder | None = (
            OfflineDecoder(prepared.folder, decoder)
            if isinstance(prepared, PreparedModel)
            else open_embedder(prepared.folder, decoder)
        )
        self._embedding = threading.Lock()
        # It also runs when Python exits, which must not happen in the middle of a step.
        self._close = weakref.finalize(self, self._model.close)

    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> list[RequestOutput]:
        """Continues one prompt or many, each a text or a list of token ids."""
        return self._complete("prompt", _several(prompts, of=(int, np.integer)), options)

    def chat(
        self, messages: Conversation | Iterable[Conversation], **options: Any
    ) -> list[RequestOutput]:
        """Answers one conversation or many, each a list of OpenAI's messages."""
        return self._complete("messages", _several(messages, of=(Mapping,)), options)

    def embed(self, texts: Prompt | Iterable[Prompt], **options: Any) -> NDArray[np.float32]:
        """One row for each text, or list of token ids."""
        embedder = self._model_for(Task.EMBED)
        assert isinstance(embedder, Embedder)
        inputs = _several(texts, of=(int, np.integer))
        vectors = []
        for start in range(0, len(inputs), _TEXTS_PER_CALL):
            call = _embed_call(inputs[start : start + _TEXTS_PER_CALL], options)
            with self._embedding:
                vectors += _vectors(embedder, call, start)
        return np.stack(vectors) if vectors else np.empty((0, 0), np.float32)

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
        decoder = self._model_for(Task.GENERATE)
        assert isinstance(decoder, OfflineDecoder)
        try:
            shared = GenerationOptions.model_validate(options)
        except ValidationError as error:
            raise explain(error) from None
        return decoder.complete([{field: each} for each in inputs], shared)

    def _model_for(self, task: Task) -> OfflineDecoder | Embedder:
        if self._model is None:
            raise invalid("This LLM has been closed.")
        if task is not self._task:
            raise invalid(f"{self._name} is {self._task.noun}, and this needs {task.noun}.")
        return self._model


def _over_stored(folder: Path, settings: DecoderSettings) -> DecoderSettings:
    """A converted repository has settings of its own."""
    return DecoderSettings.model_validate(stored_parameters(folder) | settings.as_parameters())


def _several(given: Any, of: tuple[type, ...]) -> list[Any]:
    """`of` is what a single input is made of."""
    inputs = [given] if isinstance(given, str | Mapping) else list(given)
    return [inputs] if inputs and isinstance(inputs[0], of) else inputs


def _embed_call(inputs: list[Any], options: dict[str, Any]) -> calls.Embed:
    shaping = dict(options)
    fields = {"inputs": inputs, "dimensions": shaping.pop("dimensions", None), "shaping": shaping}
    try:
        return calls.Embed.model_validate({"id": uuid.uuid4().hex, **fields}, extra="forbid")
    except ValidationError as error:
        raise explain(error) from None


def _vectors(embedder: Embedder, call: calls.Embed, start: int) -> list[NDArray[np.float32]]:
    answers: queue.SimpleQueue[Event] = queue.SimpleQueue()
    embedder.answer(call, answers.put)
    if isinstance(answer := answers.get(), Failed):
        place = f"Counting from text {start}: " if start else ""
        raise RequestError(answer.code, place + answer.message, answer.param)
    assert isinstance(answer, Reply) and isinstance(answer.result, Embeddings)
    return [np.frombuffer(base64.b64decode(each), np.float32) for each in answer.result.vectors]
