"""What Ollama's clients ask about the server and its models. None of it loads a model."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from pydantic import AliasChoices, BaseModel, Field

from despina import __version__
from despina.formats.tasks import Task
from despina.protocol.limits import MAX_NAME_LENGTH
from despina.protocol.replies import Description, EmbedderDescription
from despina_gateway.api.ollama.reply import documented
from despina_gateway.registry import LATEST_TAG
from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY
from despina_gateway.translation.bodies import Body, read_body
from despina_gateway.translation.replies import Omitted, json_reply

#: The release of Ollama whose API this is. Editors refuse a server whose number is too low.
_API_VERSION = "0.12.11"
#: A model stays until room is needed. Ollama also writes a distant date for that.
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
    size: int = Field(0, description="The gateway does not know it.")
    digest: str = Field(description="Of the name, not the weights.")
    details: OllamaDetails
    capabilities: list[str]


class OllamaModels(BaseModel):
    models: list[OllamaModel]


class OllamaLoadedModel(OllamaModel):
    expires_at: datetime = _NEVER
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


class OllamaPulled(BaseModel):
    status: str = "success"


@documented(reply=OllamaModels)
async def list_models(request: web.Request) -> web.Response:
    """The models and their adapters, loaded or not, in Ollama's shape."""
    models = await request.app[REGISTRY].current_models()
    cards = [_card(m, name) for m in models for name in (m.id, *m.entry.aliases, *m.adapters)]
    return json_reply(OllamaModels(models=cards))


@documented(reply=OllamaLoadedModels)
async def list_loaded_models(request: web.Request) -> web.Response:
    """The loaded models, in Ollama's shape."""
    cards = [
        OllamaLoadedModel(**dict(_card(model, model.id)), context_length=found.max_model_len)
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
        | {f"{architecture}.{name}": size for name, size in sizes.items()},
    )
    return json_reply(shown)


@documented(body=OllamaModelName, reply=OllamaPulled)
async def pull_model(request: web.Request) -> web.Response:
    """Succeeds for a model that is served, since programs pull before they chat."""
    body = await read_body(request, OllamaModelName)
    await request.app[REGISTRY].find(body.model)
    # One line is both a whole reply and a whole stream.
    return json_reply(OllamaPulled().model_dump_json().encode() + b"\n")


async def get_version(request: web.Request) -> web.Response:
    """The release of Ollama whose API is spoken, and Despina's own."""
    return web.json_response({"version": _API_VERSION, "despina": __version__})


def _card(model: ServedModel, name: str) -> OllamaModel:
    details = OllamaDetails(parent_model=model.id if name in model.adapters else "")
    # Any chat model calls tools, if need be by a fallback prompt.
    can = dict.fromkeys(["completion", "tools"], model.task.generates)
    can["embedding"] = model.task is Task.EMBED
    if found := model.description:
        details.quantization_level, details.context_length = found.quantization, found.max_model_len
    if isinstance(found, EmbedderDescription):
        details.embedding_length = found.dimensions
    elif isinstance(found, Description):
        details.family, details.families = found.model_type, [found.model_type]
        can |= {"tools": found.has_chat_template, "thinking": found.can_think}
        can |= {"insert": found.can_infill, "vision": bool(found.max_images)}
    tagged = name if ":" in name else name + LATEST_TAG
    return OllamaModel(
        name=tagged,
        model=tagged,
        modified_at=datetime.fromtimestamp(model.created_at, UTC),
        digest=hashlib.sha256(name.encode()).hexdigest(),
        details=details,
        capabilities=[capability for capability, has in can.items() if has],
    )


routes = [
    web.get("/api/tags", list_models),
    web.get("/api/ps", list_loaded_models),
    web.get("/api/version", get_version),
    web.post("/api/show", show_model),
    web.post("/api/pull", pull_model),
]
