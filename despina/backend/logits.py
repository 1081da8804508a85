"""The `<id>_logits` Triton model: the graph alone, with token ids in and logits out."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.hosting import GraphHost, is_hosted
from despina.backend.packed_host import PackedHost
from despina.contract.errors import RequestError, SetupError
from despina.contract.settings import DecoderSettings


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs, outputs = _host(Path(pb_utils.get_model_dir()), threads=None).tensors()
        for tensor in inputs:
            config.add_input(tensor)
        for tensor in outputs:
            config.add_output(tensor)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        threads = parameters.get("threads", {}).get("string_value")
        folder = Path(args["model_repository"]) / args["model_version"]
        self._host = _host(folder, DecoderSettings(threads=threads).threads)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        feeds = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self._host.run(feeds, request.requested_output_names())
        except RequestError as error:
            return _failure(error, pb_utils.TritonError.INVALID_ARG)
        except SetupError as error:
            return _failure(error, pb_utils.TritonError.UNAVAILABLE)
        except Exception as error:  # One that escaped would fail the other requests as well.
            return _failure(error, pb_utils.TritonError.INTERNAL)
        return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])


def _host(folder: Path, threads: int | None) -> GraphHost | PackedHost:
    return (GraphHost if is_hosted(folder) else PackedHost)(folder, threads)


def _failure(error: Exception, code: Any) -> Any:
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
