"""OpenAI's `response_format`, which is one more name for a constraint."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from despina.protocol.dialects import constrain
from despina.protocol.messages import SpellChecked

#: A schema with none of these at its top would allow any JSON.
_KEYWORDS = ("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")


class SchemaHolder(SpellChecked):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _gather_keywords(cls, fields: Any) -> Any:
        """Some clients write the schema's keywords beside `name`."""
        if isinstance(fields, dict) and any(keyword in fields for keyword in _KEYWORDS):
            schema = {key: fields[key] for key in fields if key not in ("name", "strict", "schema")}
            return fields if fields.get("schema") else {"schema": schema}
        return fields


class ResponseFormat(SpellChecked):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None
    bare_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="As llama-server takes it."
    )

    @property
    def _schema(self) -> dict[str, Any] | None:
        held = self.json_schema.json_schema if self.json_schema else None
        return self.bare_schema if held is None else held

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self._schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self

    def translate(self, options: dict[str, Any]) -> None:
        if self.type != "text":
            has_schema = self._schema or self.type == "json_schema"
            constraint = {"json": self._schema} if has_schema else {"json_object": True}
            constrain(options, constraint, "response_format")
