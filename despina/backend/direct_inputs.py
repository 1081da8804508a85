"""Reads a direct caller's tensors, which are those of Triton's vLLM backend and a few more."""

import binascii
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from despina.errors import ErrorCode, RequestError, explain, invalid
from despina.formats.vision import Grid
from despina.media.payloads import TensorImage
from despina.protocol.calls import TRACE_HEADERS, Embed, GenerationRequest, Origin
from despina.protocol.dialects import names_of_option
from despina.protocol.direct_options import read_options
from despina.protocol.json_input import parse_json
from despina.protocol.keys import SCOPE_PARAMETER
from despina.protocol.limits import (
    MAX_AUDIO_BYTES,
    MAX_IMAGES,
    MAX_REQUEST_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TOKEN_LIST,
)
from despina.protocol.messages import Image
from despina.protocol.scopes import within
from despina.protocol.speech import Audio, Hearing
from despina.protocol.tensors import Tensors

_PROMPT_INPUTS = ("text_input", "input_ids", "messages")
_STREAM_FLAGS = TypeAdapter(dict[str, bool | None])


@dataclass(frozen=True, slots=True)
class DirectEnvelope:
    """What a Triton request holds apart from its tensors."""

    origin: Origin
    #: Of the caller's key.
    scope: str
    #: Less those that are Triton's own, and the headers that it has forwarded.
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class DirectRequest:
    request: GenerationRequest
    is_streamed: bool
    #: The outputs that were asked for with a `return_` tensor.
    wanted: frozenset[str]


def read_envelope(request: Any) -> DirectEnvelope:
    try:
        request_id, given = request.request_id(), request.parameters()
    except UnicodeDecodeError:
        raise invalid("The request's id and parameters must be valid UTF-8.") from None
    parameters = parse_json(given, "The request's parameters")
    parameters.pop("id", None)  # /generate repeats the request's id here.
    headers = {name: str(parameters.pop(name)) for name in TRACE_HEADERS if name in parameters}
    scope = str(parameters.pop(SCOPE_PARAMETER, ""))
    return DirectEnvelope(
        Origin(via="triton", request_id=request_id, trace_headers=headers),
        scope,
        {name: value for name, value in parameters.items() if not name.startswith("triton_")},
    )


def asks_to_cancel(inputs: Tensors) -> bool:
    return _flag(inputs, "cancel", False)


def read_direct_request(inputs: Tensors, envelope: DirectEnvelope) -> DirectRequest:
    try:
        return _read(inputs, _read_parameters(inputs, envelope.parameters), envelope)
    except ValidationError as error:
        raise explain(error) from None


def read_embedding_request(inputs: Tensors) -> tuple[Embed, frozenset[str]]:
    """The call, and the outputs that were asked for."""
    name = "embedding_request"
    match parse_json(_text(inputs, name), name) if name in inputs else {}:
        case {"input": str() | [int(), *_] as given} as fields:
            pooling = fields.get("pooling_params") or {}
        case _:
            raise invalid(f'Give {name}, as {{"input": a text or its token ids}}.', name)
    match pooling:
        case {"dimensions": [dimensions] | dimensions} if len(pooling) == 1:
            pass
        case {} if not pooling:
            dimensions = None
        case _:
            raise invalid("pooling_params may hold only dimensions.", name)
    try:
        return Embed(inputs=[given], dimensions=dimensions), _wanted(inputs)
    except ValidationError as error:
        raise explain(error) from None


def _wanted(inputs: Tensors) -> frozenset[str]:
    asked = (name for name in inputs if name.startswith("return_") and _flag(inputs, name, False))
    return frozenset(name.removeprefix("return_") for name in asked)


def _read(inputs: Tensors, parameters: dict[str, Any], envelope: DirectEnvelope) -> DirectRequest:
    if "embedding_request" in inputs:
        raise invalid("This model writes text, and gives no embeddings.", "embedding_request")
    flags = {name: parameters.pop(name, None) for name in ("stream", "is_streaming")}
    is_streamed = _flag(inputs, "stream", any(_STREAM_FLAGS.validate_python(flags).values()))
    # A chat's prompt is the template's work, and no part of the caller's text.
    is_continued = not (is_streamed or "messages" in inputs or "audio" in inputs)
    excludes_input = _flag(inputs, "exclude_input_in_output", not is_continued)
    if is_streamed and not excludes_input:
        raise invalid("A stream never carries its prompt: drop exclude_input_in_output=false.")
    # vLLM's backend turns cumulative outputs into deltas, so only the last kind differs.
    output_kind = str(parameters.pop("output_kind", None) or 0).upper()
    if output_kind not in ("0", "1", "2", "CUMULATIVE", "DELTA", "FINAL_ONLY"):
        raise invalid("output_kind must be 0, 1 or 2, as in vLLM.", "output_kind")
    is_streamed &= output_kind not in ("2", "FINAL_ONLY")
    wanted = _wanted(inputs)
    session_id = parameters.pop("session_id", None)
    audio = _read_audio(inputs["audio"][0], parameters) if "audio" in inputs else None

    if "max_tokens" in inputs:
        for name in (*names_of_option("max_tokens"), "max_completion_tokens"):
            parameters.pop(name, None)
        parameters["max_tokens"] = int(inputs["max_tokens"][0])
    if "cumulative_logprob" in wanted:
        parameters["return_cum_log_probs"] = True
    options = read_options(parameters)
    if options.return_progress:
        raise invalid(
            "return_progress is streamed only over HTTP. Leave it out.", "return_progress"
        )
    if not is_streamed:
        options.return_incremental = True

    request = GenerationRequest(
        **_read_prompt(inputs), options=options, echo=not excludes_input, session_id=session_id
    )
    request.origin, request.audio = envelope.origin, audio
    _attach_images(request, inputs)
    return DirectRequest(within(envelope.scope, request), is_streamed, wanted)


def _read_parameters(inputs: Tensors, parameters: dict[str, Any]) -> dict[str, Any]:
    if "sampling_parameters" not in inputs:
        return parameters
    parameters = parse_json(_text(inputs, "sampling_parameters") or "{}", "sampling_parameters")
    if not isinstance(parameters, dict):
        raise invalid("sampling_parameters must be a JSON object.", "sampling_parameters")
    return parameters


def _read_prompt(inputs: Tensors) -> dict[str, Any]:
    match [name for name in _PROMPT_INPUTS if name in inputs]:
        case [] if "audio" in inputs:
            return {"prompt": ""}
        case ["text_input"]:
            return {"prompt": _text(inputs, "text_input")}
        case ["messages"]:
            return {"messages": parse_json(_text(inputs, "messages"), "messages")}
        case ["input_ids"]:
            token_ids = inputs["input_ids"]
            if not 0 < token_ids.size <= MAX_TOKEN_LIST or token_ids.min() < 0:
                message = f"input_ids must be 1 to {MAX_TOKEN_LIST:,} ids, none of them negative."
                raise invalid(message, "input_ids")
            return {"prompt": token_ids.tolist()}
    raise invalid("Give exactly one of text_input, input_ids and messages.")


def _read_audio(data: bytes, parameters: dict[str, Any]) -> Audio:
    """Takes its own parameters out. /generate can carry a file only in base64, which none is."""
    encoded = data.partition(b",")[2] if data.startswith(b"data:") else data
    with suppress(binascii.Error):
        data = binascii.a2b_base64(encoded.translate(None, b"\r\n"), strict_mode=True)
    if len(data) > MAX_AUDIO_BYTES:
        message = f"audio has {len(data):,} bytes, and the limit is {MAX_AUDIO_BYTES:,}."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message, "audio")
    own = {name: parameters.pop(name) for name in Hearing.model_fields if name in parameters}
    return Audio(data=data, **own)


def _flag(inputs: Tensors, name: str, default: bool) -> bool:
    return bool(inputs[name][0]) if name in inputs else default


def _text(inputs: Tensors, name: str) -> str:
    data: bytes = inputs[name][0]
    if len(data) > MAX_REQUEST_BYTES:
        message = f"{name} has {len(data):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message, name)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise invalid(f"{name} is not valid UTF-8, at byte {error.start:,}.", name) from None


def _attach_images(request: GenerationRequest, inputs: Tensors) -> None:
    """In a conversation they open the last user message."""
    given = {name for name in inputs if name.startswith("image") and inputs[name].size}
    if not given:
        return
    if given == {"image"}:
        images = _pictures(inputs["image"])
    elif given == {"image_embeds", "image_grids"}:
        images = list(_embeddings(inputs["image_embeds"], inputs["image_grids"]))
    else:
        raise invalid("Give either image, or both image_embeds and image_grids.")
    if request.messages is None:
        request.images = images
    elif asking := [message for message in request.messages if message.role == "user"]:
        asking[-1].images = [*images, *asking[-1].images]
    else:
        raise invalid("Images need a user message to go in.", "messages")


def _pictures(texts: NDArray[Any]) -> list[Image]:
    _check_size("image", len(texts), sum(map(len, texts)), MAX_REQUEST_BYTES)
    urls = (text if text.startswith(b"data:") else b"data:;base64," + text for text in texts)
    return [Image(url=url.decode(errors="replace")) for url in urls]


def _embeddings(tiles: NDArray[Any], grid_rows: NDArray[Any]) -> Iterator[Image]:
    _check_size("image_embeds", len(grid_rows), tiles.nbytes, MAX_TENSOR_BYTES)
    grids = [Grid(*row) for row in grid_rows.tolist()]
    counts = [grid.num_tiles for grid in grids]
    if sum(counts) != len(tiles):  # Each token is a tile of its own, in all but Idefics3.
        counts = [grid.num_tokens for grid in grids]
    if sum(counts) != len(tiles) or not all(grid.is_possible for grid in grids):
        raise invalid("image_grids does not fit image_embeds. Send both as the vision model gave.")
    for grid, own_tiles in zip(grids, np.split(tiles, np.cumsum(counts)[:-1]), strict=True):
        # A copy, since the tensor is in Triton's shared memory.
        yield TensorImage.model_construct(tiles=own_tiles.copy(), image_grid=grid)


def _check_size(name: str, num_images: int, num_bytes: int, max_bytes: int) -> None:
    if num_images > MAX_IMAGES or num_bytes > max_bytes:
        message = f"{name} may hold at most {MAX_IMAGES:,} images and {max_bytes:,} bytes."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message, name)
