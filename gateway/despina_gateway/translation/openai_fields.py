"""Request fields that several of OpenAI's APIs share, and the options that they set."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from despina.protocol.dialects import constrain, offer_to_template
from despina.protocol.messages import Input

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
Verbosity = Literal["low", "medium", "high"]


class SchemaHolder(Input):
    json_schema: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Input):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None
    bare_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="As llama-server takes it."
    )

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.bare_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self

    def translate(self, options: dict[str, Any]) -> None:
        if self.type == "json_schema" and self.json_schema:
            constrain(options, {"json": self.json_schema.json_schema}, "response_format")
        elif self.type != "text":
            constraint = {"json": self.bare_schema} if self.bare_schema else {"json_object": True}
            constrain(options, constraint, "response_format")


def set_effort(options: dict[str, Any], effort: Effort | None) -> None:
    if effort is not None:
        offer_to_template(options, reasoning_effort=effort, enable_thinking=effort != "none")


def set_verbosity(options: dict[str, Any], verbosity: Verbosity) -> None:
    if verbosity != "medium":
        offer_to_template(options, verbosity=verbosity)
