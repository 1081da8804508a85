"""A model knows only functions. These make other kinds of tool into one, or leave them out."""

import logging
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import model_validator

from despina.errors import RequestError, invalid, quoted
from despina.protocol.json_input import partial_object
from despina.protocol.messages import Function, Input, InputGrammar, Tool

logger = logging.getLogger(__name__)

STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}
INTEGER = {"type": "integer"}

_MAX_LOGGED_KINDS = 8


def object_of(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    properties = required | optional
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


def log_left_out(kinds: Iterable[str]) -> None:
    """A client cannot help offering what its plug-ins bring, so that fails no request."""
    if names := [quoted(kind) for kind in dict.fromkeys(kinds)][:_MAX_LOGGED_KINDS]:
        logger.info("Hosted tools are left out of the prompt: %s.", ", ".join(names))


def cannot_force(name: str) -> RequestError:
    return invalid(
        f"'tool_choice' asks for {quoted(name)}, which is not among the 'tools' that the client "
        "runs. This server has no hosted tools.",
        "tool_choice",
    )


def allowed_tools(tools: list[Tool], names: list[str]) -> list[Tool]:
    allowed = set(names)
    if unknown := allowed.difference(tool.function.name for tool in tools):
        raise invalid(
            f"'tool_choice' allows {quoted(min(unknown))}, which is not among 'tools'.",
            "tool_choice",
        )
    return [tool for tool in tools if tool.function.name in allowed]


def finished_arguments(text: str) -> dict[str, Any]:
    """As much as was finished, which is also what the SDKs make of a stream that was cut short."""
    return partial_object(text, keeps_open_string=False)


class CustomFormat(Input):
    """What the text that a custom tool takes must look like."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        """Chat nests what Responses does not."""
        nested = fields.get("grammar") if isinstance(fields, dict) else None
        return fields | nested if isinstance(nested, dict) else fields


def custom_function(name: str, description: str | None, form: CustomFormat | None) -> Function:
    """A custom tool takes free text, which the model writes as the one argument `input`."""
    text, grammar = dict(STRING), None
    if form and form.definition:
        grammar = InputGrammar(syntax=form.syntax, definition=form.definition)
        text["description"] = f"It must follow this {form.syntax} grammar:\n{form.definition}"
    parameters = object_of({"input": text})
    return Function(
        name=name, description=description, parameters=parameters, input_grammar=grammar
    )


class CustomInput:
    """Reads a custom tool's text out of its function's arguments, as they arrive."""

    def __init__(self) -> None:
        self.text = ""
        self._arguments = ""

    def add(self, arguments: str) -> str:
        """Returns what the text has gained."""
        self._arguments += arguments
        text = partial_object(self._arguments, keeps_open_string=True).get("input")
        gain = text[len(self.text) :] if isinstance(text, str) else ""
        self.text += gain
        return gain
