"""What `despina serve` prints once it is ready: where it listens, and a command to try."""

import json
import shlex

from despina.errors import in_units
from despina.formats.tasks import Task
from despina.protocol.catalogue import Abilities
from despina.protocol.replies import Description
from despina.protocol.tensors import encoder_name, triton_name
from despina.supervisor.deployment import ModelSpec
from despina.supervisor.settings import TritonSettings
from despina_gateway.listening import url_of
from despina_gateway.settings import GatewaySettings

_QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"
_CHAT_ROUTE = "/v1/chat/completions"
_BODIES: dict[str, dict[str, object]] = {
    _CHAT_ROUTE: {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 32},
    Task.GENERATE.route: {"prompt": _OPENING, "max_tokens": 32},
    Task.EMBED.route: {"input": _QUESTION},
    Task.SCORE.route: {"query": _QUESTION, "documents": ["Oslo is cold.", f"{_OPENING} Paris."]},
    Task.CLASSIFY.route: {"input": "What a fine day!"},
}


def summary(spec: ModelSpec, model: Description, num_ranks: int) -> str:
    """How a loaded model runs."""
    line = f"{spec.id} runs on the {model.runner} runner, with quantization {model.quantization}"
    if model.task is Task.TRANSCRIBE:
        line += ", and transcribes speech."
    else:
        line += (
            f" and a context of {model.max_model_len:,} tokens: {model.chat_formats}. "
            f"By default its replies are {model.default_sampling}."
        )
    if layers := model.stage_layers:
        line += f" Its {len(layers)} stages have {' + '.join(map(str, layers))} layers."
    if model.weights_bytes:
        line += f" The weights take {in_units(model.weights_bytes)}."
    line += f" The KV budget is {in_units(model.kv_cache_bytes)}"
    line += f" for each of {num_ranks} ranks." if num_ranks > 1 else "."
    if model.quantization == "none" and spec.source.quantization == "auto":
        return f"{line} Its weights are as they came; --quantization int8 would be faster."
    return line


def gateway_greeting(settings: GatewaySettings, model_id: str, model: Abilities) -> str:
    url, route = url_of(settings), _CHAT_ROUTE if model.has_chat_template else model.task.route
    words = ["curl", url + route]
    if settings.uds:
        words += ["--unix-socket", str(settings.uds)]
    if settings.ssl_certfile:
        words += ["--cacert", str(settings.ssl_certfile)]
    if model.task is Task.TRANSCRIBE:
        words += ["--form-string", f"model={model_id}", "-F", "file=@talk.mp3"]
    else:
        body = {"model": model_id, **_BODIES[route]}
        words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    return _greeting(str(settings.uds or url), _curl(words, settings.api_key))


def headless_greeting(settings: TritonSettings, model_id: str, model: Abilities) -> str:
    if not settings.http_address:
        command = f"despina gateway --triton-url {settings.grpc_address}"
        return _greeting(f"{settings.grpc_address} (gRPC)", command)
    name_of = triton_name if model.task.generates else encoder_name
    url = f"http://{settings.http_address}/v2/models/{name_of(model_id)}/generate"
    if model.task is Task.TRANSCRIBE:
        body = """printf '{"audio": "%s"}' "$(base64 -w0 talk.mp3)\""""
        command = f"{body} | {_curl(['curl', url, '-d', '@-'], settings.api_key)}"
    else:
        command = _curl(["curl", url, "-d", json.dumps({"text_input": _OPENING})], settings.api_key)
    return _greeting(f"{settings.grpc_address} (gRPC) and {settings.http_address} (HTTP)", command)


def _curl(words: list[str], keys: list[str]) -> str:
    return shlex.join(words) + (' -H "Authorization: Bearer $DESPINA_API_KEY"' if keys else "")


def _greeting(address: str, command: str) -> str:
    return f"Despina is ready on {address}. Try:\n\n  {command}\n"
