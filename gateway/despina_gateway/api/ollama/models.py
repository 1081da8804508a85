"""What Ollama's clients ask about the server and its models. None of it loads a model."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from pydantic import AliasChoices, BaseModel, Field

from despina import __version__
from despina.formats.tasks import Task
from despina.protocol.limits import MAX_NAME_LENGTH
from despina_gateway.api.ollama.reply import documented
from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY
from despina_gateway.translation.bodies import Body, read_body
from despina_gateway.translation.replies import Omitted, json_reply

#: The release of Ollama whose API this is. Editors refuse a server whose number is too low.
_API_VERSION = "0.12.11"
#: For a model that stays until its room is needed, Ollama too writes a distant date.
_NEVER = datetime(2300, 1, 1, tzinfo=UTC)


class OllamaModelName(Body):
    model: str | None = Field(
        None, max_length=MAX_NAME_LENGTH, validation_alias=AliasChoices("model", "name")
    )


class OllamaDetails(BaseModel):
    """Strictly typed clients need every field, so what is unknown is empty."""

    parent_model: str = ""
    format: str = "onnx"
    family: str = ""
    families: list[str] = []
    parameter_size: str = ""
    quantization_level: str = ""
    context_length: Omitted[int] = None
    embedding_length: Omitted[int] = None


class OllamaModel(BaseModel):
    name: str
    model: str
    modified_at: datetime
    size: int = Field(description="Bytes on disk. For a loaded model, its weights and KV budget.")
    digest: str = Field(description="It changes with the model's files.")
    details: OllamaDetails
    capabilities: list[str]


class OllamaModels(BaseModel):
    models: list[OllamaModel]


class OllamaLoadedModel(OllamaModel):
    expires_at: datetime
    size_vram: int = 0
    context_length: int


class OllamaLoadedModels(BaseModel):
    models: list[OllamaLoadedModel]


class OllamaShownModel(BaseModel):
    modelfile: str = ""
    license: str = ""
    parameters: str
    template: str
    details: OllamaDetails
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: datetime


@documented(reply=OllamaModels)
async def list_models(request: web.Request) -> web.Response:
    """The models and their adapters, loaded or not, in Ollama's shape."""
    models = await request.app[REGISTRY].current_models()
    cards = [_card(model, name) for model in models for name in model.names]
    return json_reply(OllamaModels(models=cards))


@documented(reply=OllamaLoadedModels)
async def list_loaded_models(request: web.Request) -> web.Response:
    """The loaded models, in Ollama's shape."""
    cards = [
        OllamaLoadedModel(
            **dict(_card(model, model.id)) | {"size": model.card.memory_bytes},
            expires_at=model.card.expires_at or _NEVER,
            context_length=found.max_model_len,
        )
        for model in await request.app[REGISTRY].current_models()
        if (found := model.description)
    ]
    return json_reply(OllamaLoadedModels(models=cards))


@documented(body=OllamaModelName, reply=OllamaShownModel)
async def show_model(request: web.Request) -> web.Response:
    """What a model can do, in Ollama's shape."""
    body, registry = await read_body(request, OllamaModelName), request.app[REGISTRY]
    await registry.current_models()
    model, adapter = await registry.find(body.model)
    card = _card(model, adapter or model.id)
    details, architecture = card.details, card.details.family or "unknown"
    sizes = details.model_dump(include={"context_length", "embedding_length"})
    shown = OllamaShownModel(
        **dict(card),
        parameters=f"num_ctx {details.context_length}" if details.context_length else "",
        # Continue looks for `.Suffix` here, to learn whether the model can fill in the middle.
        template="{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in card.capabilities),
        model_info={"general.architecture": architecture, "general.basename": adapter or model.id}
        | {"general.parameter_count": model.card.abilities.num_parameters}
        | {f"{architecture}.{name}": size for name, size in sizes.items()},
    )
    return json_reply(shown)


async def get_version(request: web.Request) -> web.Response:
    """The release of Ollama whose API is spoken, and Despina's own."""
    return web.json_response({"version": _API_VERSION, "despina": __version__})


def _card(model: ServedModel, name: str) -> OllamaModel:
    card, abilities = model.card, model.card.abilities
    details = OllamaDetails(
        parent_model=model.id if name in abilities.adapters else "",
        family=abilities.model_type,
        families=list(filter(None, [abilities.model_type])),
        parameter_size=_in_ollamas_words(abilities.num_parameters),
        quantization_level=abilities.quantization,
        context_length=abilities.max_model_len,
        embedding_length=abilities.dimensions,
    )
    can = {
        "completion": model.task is Task.GENERATE,
        # Any chat model calls tools, if need be by a fallback prompt.
        "tools": abilities.has_chat_template,
        "embedding": model.task is Task.EMBED,
        "thinking": abilities.can_think,
        "insert": abilities.can_infill,
        "vision": bool(abilities.max_images),
        "audio": abilities.can_hear,
    }
    tagged = name if ":" in name else f"{name}:latest"
    return OllamaModel(
        name=tagged,
        model=tagged,
        modified_at=card.modified_at,
        size=card.disk_bytes,
        # Clients take entries with one digest for one model.
        digest=hashlib.sha256(f"{card.digest} {name}".encode()).hexdigest(),
        details=details,
        capabilities=[capability for capability, has in can.items() if has],
    )


def _in_ollamas_words(count: int) -> str:
    """Such as 8.0B or 134.52M."""
    for unit, letter, digits in ((10**9, "B", 1), (10**6, "M", 2), (10**3, "K", 0)):
        if count >= unit:
            return f"{count / unit:.{digits}f}{letter}"
    return str(count or "")


routes = [
    web.get("/api/tags", list_models),
    web.get("/api/ps", list_loaded_models),
    web.get("/api/version", get_version),
    web.post("/api/show", show_model),
]
