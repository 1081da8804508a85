"""The tools of a Responses request, as the functions that the model is shown.

Each kind that the client runs has items of its own for a call and its result. Hosted tools are
left out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from despina.errors import invalid
from despina.protocol.dialects import ToolMode
from despina.protocol.limits import MAX_TOOLS
from despina.protocol.messages import Function, FunctionName, Input, Name, NamedToolChoice, Tool
from despina_gateway.api.responses.built_ins import BUILT_INS, BuiltIn
from despina_gateway.translation.bodies import expecting
from despina_gateway.translation.replies import Omitted
from despina_gateway.translation.tools import (
    CustomFormat,
    allowed_tools,
    cannot_force,
    custom_function,
    log_left_out,
)


class ResponseTool(Input):
    model_config = ConfigDict(extra="allow")

    type: Name = "function"
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = Field(None, description="Of a custom tool.")
    tools: list["ResponseTool"] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True, description="Of a namespace."
    )
    defer_loading: bool = Field(False, description="Hide it until a `tool_search` finds it.")

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError(f"a {self.type} tool needs a name")
        return self

    @property
    def is_hosted(self) -> bool:
        match self.type, self.model_extra:
            case "shell", {"environment": {"type": place}}:
                return bool(place != "local")
            case "tool_search", others:
                return (others or {}).get("execution") != "client"
        return self.type not in ("function", "custom", "namespace", *BUILT_INS)

    def as_repeated(self) -> dict[str, Any]:
        """For the response."""
        blanks = dict.fromkeys(["description", "parameters", "strict"] * (self.type == "function"))
        return {"type": self.type} | blanks | self.model_dump(exclude_unset=True)


ResponseTools = Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class OneTool(Input):
    type: Name
    name: Omitted[Name] = None
    namespace: Omitted[Name] = None


class SomeTools(Input):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[OneTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


ResponseToolChoice = Annotated[
    ToolMode | SomeTools | OneTool,
    Field(union_mode="left_to_right"),
    expecting('auto, none, required, or {"type": "function", "name": "..."}'),
]


@dataclass
class ClientTool:
    """One that the client runs."""

    kind: Literal["function", "custom"] | BuiltIn
    namespace: str | None
    #: As the client knows it. The model knows it by the name of `function`.
    name: str
    function: Function


class Toolset:
    def __init__(self, offered: list[ResponseTool], found: list[ResponseTool]) -> None:
        """`found` are those that the conversation's items have added."""
        log_left_out(tool.type for tool in offered if tool.is_hosted)
        can_search = any(tool.type == "tool_search" and not tool.is_hosted for tool in offered)
        self._tools = list(_flatten(offered, hides_deferred=can_search))
        known = {(tool.namespace, tool.name) for tool in self._tools}
        added = {(tool.namespace, tool.name): tool for tool in _flatten(found)}
        self._tools += [tool for key, tool in added.items() if key not in known]
        if len(self._tools) > MAX_TOOLS:
            raise invalid(f"'tools' must come to at most {MAX_TOOLS} functions.", "tools")
        # A short name costs the model fewer tokens, so only a clash brings in the namespace.
        counts = Counter(tool.name for tool in self._tools)
        for tool in self._tools:
            scope = "builtin" if isinstance(tool.kind, BuiltIn) else tool.namespace
            if scope and counts[tool.name] > 1:
                tool.function.name = f"{scope.rstrip('_')}__{tool.name}"

    def called(self, function_name: str) -> ClientTool:
        """What the model means by that name."""
        known = (tool for tool in self._tools if tool.function.name == function_name)
        return next(known, None) or ClientTool(
            "function", None, function_name, Function.model_construct(name=function_name)
        )

    def function_name(self, kind: str, name: str | None, namespace: str | None) -> str | None:
        """What the model calls the tool that the client names so, if it is shown that tool."""
        for tool in self._tools:
            if isinstance(tool.kind, BuiltIn):
                is_meant = kind in BUILT_INS and BUILT_INS[kind].name == tool.name
            else:
                is_meant = (kind, name, namespace) == (tool.kind, tool.name, tool.namespace)
            if is_meant:
                return tool.function.name
        return None

    def options(self, choice: ResponseToolChoice) -> dict[str, Any]:
        """`tools` and `tool_choice`."""
        tools = [Tool(function=tool.function) for tool in self._tools]
        match choice:
            case SomeTools(mode=mode, tools=allowed):
                names = [name for each in allowed for name in self._names_of(each)]
                return {"tools": allowed_tools(tools, names), "tool_choice": mode}
            case OneTool():
                if not (names := self._names_of(choice)):
                    raise cannot_force(choice.name or choice.type)
                if len(names) > 1:
                    return {"tools": allowed_tools(tools, names), "tool_choice": "required"}
                named = NamedToolChoice(function=FunctionName(name=names[0]))
                return {"tools": tools, "tool_choice": named}
        return {"tools": tools, "tool_choice": choice}

    def _names_of(self, choice: OneTool) -> list[str]:
        if name := self.function_name(choice.type, choice.name, choice.namespace):
            return [name]
        if choice.type == "namespace":
            return [tool.function.name for tool in self._tools if tool.namespace == choice.name]
        # An unknown function is refused by its name further on, and a hosted tool has none.
        return [choice.name] if choice.name and choice.type in ("function", "custom") else []


def _flatten(
    tools: Iterable[ResponseTool], hides_deferred: bool = False, namespace: str | None = None
) -> Iterator[ClientTool]:
    for tool in tools:
        name = tool.name or ""
        if tool.is_hosted or (tool.defer_loading and hides_deferred):
            continue
        if tool.type == "namespace":
            yield from _members(tool, hides_deferred)
        elif tool.type == "function":
            yield ClientTool("function", namespace, name, Function.model_validate(dict(tool)))
        elif tool.type == "custom":
            function = custom_function(name, tool.description, tool.format)
            yield ClientTool("custom", namespace, name, function)
        else:
            kind = BUILT_INS[tool.type]
            function = Function(
                name=kind.name,
                description=tool.description or kind.description,
                parameters=tool.parameters or kind.parameters,
            )
            yield ClientTool(kind, None, kind.name, function)


def _members(namespace: ResponseTool, hides_deferred: bool) -> Iterator[ClientTool]:
    """Each says whose it is, and the first also what they are all for."""
    purpose = f": {namespace.description}" if namespace.description else ""
    for member in _flatten(namespace.tools, hides_deferred, namespace.name):
        own = member.function.description or ""
        member.function.description = f"({namespace.name}{purpose}) {own}".rstrip()
        purpose = ""
        yield member
