"""What `despina serve` prints once it is ready: where it listens, and a command to try."""

import json
import shlex

from despina.contract.tensors import triton_name
from despina.launch.triton import TritonSettings
from despina_gateway.listening import url_of
from despina_gateway.settings import GatewaySettings

_QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"


def gateway_greeting(settings: GatewaySettings, model_id: str, can_chat: bool) -> str:
    url = url_of(settings)
    words = ["curl", f"{url}/v1/{'chat/completions' if can_chat else 'completions'}"]
    if settings.uds:
        words += ["--unix-socket", str(settings.uds)]
    if settings.ssl_certfile:
        words += ["--cacert", str(settings.ssl_certfile)]
    prompt = (
        {"messages": [{"role": "user", "content": _QUESTION}]} if can_chat else {"prompt": _OPENING}
    )
    body = {"model": model_id, **prompt, "max_tokens": 32}
    words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key = ' -H "Authorization: Bearer $DESPINA_API_KEY"' if settings.api_key else ""
    return _greeting(str(settings.uds or url), shlex.join(words) + key)


def headless_greeting(settings: TritonSettings, model_id: str) -> str:
    url = f"http://{settings.http_address}/v2/models/{triton_name(model_id)}/generate"
    command = shlex.join(["curl", url, "-d", json.dumps({"text_input": _OPENING})])
    return _greeting(f"{settings.grpc_address} (gRPC) and {settings.http_address} (HTTP)", command)


def _greeting(address: str, command: str) -> str:
    return f"Despina is ready on {address}. Try:\n\n  {command}\n"
