"""Reads what Triton hands to a model of ours: its parameters, and a gateway's calls."""

from typing import Any

from pydantic import ValidationError

from despina.errors import SetupError, explain
from despina.protocol import calls
from despina.settings import DecoderSettings


def read_settings(config: dict[str, Any]) -> DecoderSettings:
    # Names in capitals, such as EXECUTION_ENV_PATH, are the Python backend's own.
    parameters = config.get("parameters", {}).items()
    given = {name: value["string_value"] for name, value in parameters if not name.isupper()}
    try:
        return DecoderSettings.model_validate(given)
    except ValidationError as error:
        raise SetupError(f"In the model's config.pbtxt: {explain(error).message}") from error


def read_call(payload: bytes) -> calls.Call:
    try:
        return calls.CALL_ADAPTER.validate_json(payload)
    except ValidationError as error:
        raise explain(error) from None
