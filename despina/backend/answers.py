"""What the Triton models that give one response to each request have in common."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from despina.contract.errors import RequestError, SetupError
from despina.contract.settings import DecoderSettings

Tensors = Mapping[str, NDArray[Any]]


def configured_threads(args: dict[str, str]) -> int | None:
    """The `threads` parameter, given the arguments of `initialize`."""
    parameters = json.loads(args["model_config"])["parameters"]
    return DecoderSettings(threads=parameters.get("threads", {}).get("string_value")).threads


def answer(request: Any, run: Callable[[Tensors], Tensors]) -> Any:
    try:
        outputs = run(inputs_of(request))
    except Exception as error:  # One that escaped would fail the other requests as well.
        return failure(error)
    return success(outputs)


def inputs_of(request: Any) -> Tensors:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def success(outputs: Tensors) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])


def failure(error: Exception) -> Any:
    codes = pb_utils.TritonError
    match error:
        case RequestError():
            code = codes.INVALID_ARG
        case SetupError():
            code = codes.UNAVAILABLE
        case _:
            code = codes.INTERNAL
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
