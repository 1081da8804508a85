"""A conversation and its tools, in the shape of OpenAI's chat API."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from despina.contract.limits import MAX_NAME_LENGTH, MAX_TOOLS

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class Input(BaseModel):
    """Something that a caller sent. Null and `[]` mean absent; unknown fields are dropped."""

    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and value != []}


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image_url" | "image" | "input_audio" | "file" as kind}:
                raise ValueError(f"this model reads only text, but a part has the type '{kind}'")
            case _:
                raise ValueError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(texts)


Content = Annotated[
    str, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[dict[str, Any]])
]


class FunctionCall(Input):
    name: str = ""
    arguments: str | dict[str, Any] = Field(
        "", description="JSON text, possibly cut short, or the object itself."
    )


class ToolCall(Input):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Input):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None


class Function(Input):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Input):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Input):
    name: Name


class NamedToolChoice(Input):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice
