"""The tools of a Messages request, as the functions that the model is shown."""

from typing import Any, Literal, Self

from pydantic import model_validator

from despina.protocol.messages import Function, Input, Name, Tool
from despina_gateway.translation.tools import INTEGER, STRING, object_of

_PAIR = {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2}
_EDITS = {
    **dict.fromkeys(["file_text", "old_str", "new_str", "insert_text"], STRING),
    "insert_line": INTEGER,
    "view_range": _PAIR,
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_SCREEN_ACTIONS = [
    *("screenshot", "left_click", "right_click", "middle_click", "double_click"),
    *("left_click_drag", "mouse_move", "scroll", "type", "key", "wait"),
]

#: Tools that the client runs but does not describe, by their type less its date.
_BUILT_INS: dict[str, tuple[str, dict[str, Any]]] = {
    "bash": (
        "Runs a command in a bash session that lasts, and returns its output.",
        object_of({}, command=STRING, restart={"type": "boolean"}),
    ),
    "text_editor": (
        "Views a file or folder, creates a file, replaces `old_str` in it, or inserts a text.",
        object_of({"command": {"enum": _EDIT_COMMANDS}, "path": STRING}, **_EDITS),
    ),
    "memory": (
        "Reads and edits your notes, which are files under /memories that outlast this chat.",
        object_of(
            {"command": {"enum": [*_EDIT_COMMANDS, "delete", "rename"]}},
            **dict.fromkeys(["path", "old_path", "new_path"], STRING) | _EDITS,
        ),
    ),
    "computer": (
        "Acts on a computer's screen with its mouse and keyboard, or takes a screenshot.",
        object_of(
            {"action": {"enum": _SCREEN_ACTIONS}},
            coordinate=_PAIR,
            start_coordinate=_PAIR,
            text=STRING,
            scroll_direction={"enum": ["up", "down", "left", "right"]},
            scroll_amount=INTEGER,
            duration={"type": "number"},
        ),
    ),
}


class MessagesTool(Input):
    type: Name = "custom"
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type == "custom" and (self.name is None or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        return self

    def as_tool(self) -> Tool | None:
        """None for a hosted one."""
        description, schema = self.description, self.input_schema
        if schema is None:
            description, schema = _BUILT_INS.get(self.type.rpartition("_")[0], (None, None))
        if schema is None or self.name is None:
            return None
        return Tool(
            function=Function(
                name=self.name, description=description, parameters=schema, strict=self.strict
            )
        )


class ToolPolicy(Input):
    type: Literal["auto", "any", "none", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type 'tool' needs a name")
        return self

    def as_choice(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type
