"""GET /openapi.json, made from the mounted routes and their pydantic models."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from despina import __version__
from despina.protocol.options import GenerationOptions
from despina_gateway.state import SETTINGS
from despina_gateway.translation.bodies import GenerationBody
from despina_gateway.translation.replies import Translation

HandlerT = TypeVar("HandlerT")
Schema = dict[str, Any]

_SCHEMAS_AT = "#/components/schemas/"
_JSON = "application/json"


class _Shapes(NamedTuple):
    body: type[BaseModel] | None
    reply: type[BaseModel]
    failure: type[BaseModel]
    stream_type: str | None
    body_type: str


_SHAPES: dict[object, _Shapes] = {}


class Problem(BaseModel):
    type: str
    message: str
    param: str | None = None
    code: str | None = None


class ErrorReply(BaseModel):
    error: Problem


def documented(
    *,
    reply: type[BaseModel],
    body: type[BaseModel] | None = None,
    body_type: str = _JSON,
    failure: type[BaseModel] = ErrorReply,
    streams: bool = False,
    stream_type: str = Translation.STREAM_TYPE,
) -> Callable[[HandlerT], HandlerT]:
    """Says what a handler reads and writes. Without this, its route is listed with no schemas."""

    def note(handler: HandlerT) -> HandlerT:
        _SHAPES[handler] = _Shapes(
            body, reply, failure, stream_type if streams else None, body_type
        )
        return handler

    return note


async def get_openapi(request: web.Request) -> web.Response:
    """Returns this document."""
    prefix = request.app[SETTINGS].root_path
    paths: dict[str, Schema] = {}
    for route in request.app.router.routes():
        path = route.resource.canonical if route.resource else ""
        if route.method != "HEAD" and path.startswith(f"{prefix}/"):
            operation = _operation(path, route.handler)
            paths.setdefault(path.removeprefix(prefix), {})[route.method.lower()] = operation
    return web.json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "Despina", "version": __version__},
            "servers": [{"url": prefix or "/"}],
            "paths": paths,
            "components": {
                "schemas": _schemas(),
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
            "security": [{"key": []}] if request.app[SETTINGS].api_key else [],
        }
    )


def _operation(path: str, handler: Callable[..., Any]) -> Schema:
    success: Schema = {"description": "Success."}
    failure: Schema = {"description": "A failure.", "content": _json(ErrorReply)}
    operation: Schema = {
        "summary": (inspect.getdoc(handler) or handler.__name__.replace("_", " ")).splitlines()[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", path)
        ],
        "responses": {"200": success, "default": failure},
    }
    if shapes := _SHAPES.get(handler):
        success["content"], failure["content"] = _json(shapes.reply), _json(shapes.failure)
        if shapes.stream_type:
            success["content"][shapes.stream_type] = {}
        if shapes.body:
            content = {shapes.body_type: _json(shapes.body)[_JSON]}
            operation["requestBody"] = {"required": True, "content": content}
    return operation


def _json(model: type[BaseModel]) -> Schema:
    return {_JSON: {"schema": {"$ref": _SCHEMAS_AT + model.__name__}}}


@functools.cache
def _schemas() -> Schema:
    bodies = [shapes.body for shapes in _SHAPES.values() if shapes.body]
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        (GenerationOptions, "validation"),
        *((body, "validation") for body in bodies),
        *((shapes.reply, "serialization") for shapes in _SHAPES.values()),
        *((shapes.failure, "serialization") for shapes in _SHAPES.values()),
    ]
    _, document = models_json_schema(models, ref_template=_SCHEMAS_AT + "{model}")
    schemas: Schema = document["$defs"]
    options = schemas.pop(GenerationOptions.__name__)["properties"]
    for body in bodies:
        if issubclass(body, GenerationBody):
            allowed = {name: options[name] for name in options if name not in body.UNSUPPORTED}
            schemas[body.__name__]["properties"] = allowed | schemas[body.__name__]["properties"]
    return schemas


routes = [web.get("/openapi.json", get_openapi)]
