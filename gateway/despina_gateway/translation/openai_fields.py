"""Request fields that several of OpenAI's APIs share, and the options that they set."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from despina.errors import invalid, quoted
from despina.protocol.messages import Input, Tool
from despina.protocol.options import GUIDED_FIELDS
from despina_gateway.translation.bodies import expecting, names_of_option

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
Verbosity = Annotated[Literal["medium"], expecting("'medium': ask for a length in the prompt")]


class SchemaHolder(Input):
    json_schema: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Input):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self

    def translate(self, options: dict[str, Any]) -> None:
        if self.type == "json_object":
            constrain(options, {"json_object": True}, "response_format")
        elif self.type == "json_schema" and self.json_schema:
            constrain(options, {"json": self.json_schema.json_schema}, "response_format")


def constrain(options: dict[str, Any], constraint: dict[str, Any], field: str) -> None:
    for rival in GUIDED_FIELDS.union(names_of_option("structured_outputs")):
        if rival in options:
            raise invalid(f"Give either '{field}' or '{rival}', not both.", field)
    options["structured_outputs"] = constraint


def offer_to_template(options: dict[str, Any], **variables: Any) -> None:
    """Adds template variables, under any that the request gave by name."""
    given = options.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise invalid("'chat_template_kwargs' must be an object.", "chat_template_kwargs")
    options["chat_template_kwargs"] = variables | given


def set_effort(options: dict[str, Any], effort: Effort | None) -> None:
    if effort is not None:
        offer_to_template(options, reasoning_effort=effort, enable_thinking=effort != "none")


def allowed_tools(tools: list[Tool], names: list[str]) -> list[Tool]:
    allowed = set(names)
    if unknown := allowed.difference(tool.function.name for tool in tools):
        raise invalid(
            f"'tool_choice' allows {quoted(min(unknown))}, which is not among 'tools'.",
            "tool_choice",
        )
    return [tool for tool in tools if tool.function.name in allowed]
