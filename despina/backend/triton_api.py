"""What our models take from Triton's Python backend: settings, tensors, responses and its log."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from pydantic import ValidationError

from despina.errors import ErrorCode, RequestError, SetupError, as_request_error, explain
from despina.formats.version_settings import VersionSettings
from despina.machine import bind_to_cpus, parse_cpus
from despina.protocol.tensors import Tensors
from despina.settings import DecoderSettings

# /generate turns these into an HTTP status.
_TRITON_CODES = {
    ErrorCode.QUEUE_FULL: "UNAVAILABLE",
    ErrorCode.UNAVAILABLE: "UNAVAILABLE",
    ErrorCode.TIMEOUT: "UNAVAILABLE",
    ErrorCode.CANCELLED: "CANCELLED",
    ErrorCode.INTERNAL: "INTERNAL",
}


def version_folder(args: dict[str, str]) -> Path:
    """`args`, here and below, are the arguments of `initialize`."""
    return Path(args["model_repository"]) / args["model_version"]


def _parameters(args: dict[str, str]) -> dict[str, str]:
    # Names in capitals, such as EXECUTION_ENV_PATH, are the Python backend's own.
    parameters = json.loads(args["model_config"]).get("parameters", {}).items()
    shared = {name: value["string_value"] for name, value in parameters if not name.isupper()}
    return VersionSettings.read(version_folder(args)).merged_with(shared)


def configured_threads(args: dict[str, str]) -> int | None:
    return DecoderSettings.model_validate({"threads": _parameters(args).get("threads")}).threads


def read_settings(args: dict[str, str]) -> DecoderSettings:
    try:
        return DecoderSettings.model_validate(_parameters(args))
    except ValidationError as error:
        raise SetupError(f"In the model's config.pbtxt: {explain(error).message}") from error


def bind_to_own_cpus(settings: DecoderSettings) -> None:
    """Before the model is opened, so that Linux takes its memory from these CPUs' node."""
    if not (cpus := parse_cpus(settings.cpus or "")):
        return
    if not cpus <= os.sched_getaffinity(0):
        raise SetupError(
            f"--cpus {settings.cpus} has CPUs that Triton may not use. Leave those out."
        )
    bind_to_cpus(cpus)


def inputs_of(request: Any) -> Tensors:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def success(outputs: Tensors) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])


def failure(error: Exception) -> Any:
    """The message begins with our own code, since a gRPC stream drops Triton's."""
    if isinstance(error, SetupError):
        error = RequestError(ErrorCode.UNAVAILABLE, str(error))
    error = as_request_error(error)
    code = getattr(pb_utils.TritonError, _TRITON_CODES.get(error.code, "INVALID_ARG"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{error.code}: {error}", code))


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(self.format(record))
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(self.format(record))
        else:
            pb_utils.Logger.log_info(self.format(record))


def forward_logs() -> None:
    logger = logging.getLogger("despina")
    logger.handlers = [_TritonHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
