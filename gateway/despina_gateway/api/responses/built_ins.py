"""The tools that a client runs and OpenAI has defined, such as its shell and `apply_patch`."""

from dataclasses import dataclass, field, replace
from typing import Any

from despina_gateway.translation.tools import INTEGER, STRING, STRINGS, object_of


@dataclass(frozen=True)
class BuiltIn:
    """A kind of tool whose arguments OpenAI has fixed, and which has no name of its own."""

    name: str
    #: The member of its call item that holds the arguments. None: they are members themselves.
    member: str | None
    description: str
    parameters: dict[str, Any]
    #: What its arguments have in an item, unless the model says otherwise.
    defaults: dict[str, Any] = field(default_factory=dict)
    #: The item's other members.
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def call_type(self) -> str:
        return f"{self.name}_call"

    def members_of(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call's, as its item has them."""
        if self.member is None:
            return self.constants | {k: arguments[k] for k in _COMPUTER_MEMBERS if k in arguments}
        return self.constants | {self.member: self.defaults | arguments}

    def arguments_of(self, members: dict[str, Any]) -> dict[str, Any]:
        """A replayed item's, as the model wrote them."""
        if self.member is None:
            return {name: members[name] for name in _COMPUTER_MEMBERS if name in members}
        given = members.get(self.member)
        return {
            name: value
            for name, value in (given.items() if isinstance(given, dict) else ())
            if name in self.parameters["required"] or value not in (None, self.defaults.get(name))
        }


def _action(kind: str, required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return object_of({"type": {"const": kind}} | required, **optional)


_COMPUTER_MEMBERS = ("action", "actions")
_POINT = {"x": INTEGER, "y": INTEGER}
_COMPUTER_ACTIONS = [
    _action("screenshot", {}),
    _action("click", _POINT | {"button": {"enum": ["left", "right", "wheel"]}}),
    _action("double_click", _POINT),
    _action("move", _POINT),
    _action("drag", {"path": {"type": "array", "items": object_of(_POINT)}}),
    _action("scroll", _POINT | {"scroll_x": INTEGER, "scroll_y": INTEGER}),
    _action("type", {"text": STRING}),
    _action("keypress", {"keys": STRINGS}),
    _action("wait", {}),
]

_LOCAL_SHELL = BuiltIn(
    "local_shell",
    "action",
    "Runs a program with its arguments, and returns its output.",
    object_of({"command": STRINGS}, working_directory=STRING, timeout_ms=INTEGER),
    defaults={"type": "exec", "command": [], "env": {}},
)
_SHELL = BuiltIn(
    "shell",
    "action",
    "Runs shell commands in order, and returns their output.",
    object_of({"commands": STRINGS}, timeout_ms=INTEGER),
    defaults={"commands": []},
    constants={"environment": {"type": "local"}},
)
_APPLY_PATCH = BuiltIn(
    "apply_patch",
    "operation",
    "Creates, updates or deletes a file. In `diff`, a line starts with + to add it, - to remove "
    "it, or a space for context, and each hunk of an update starts with a line of @@.",
    object_of(
        {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": STRING},
        diff=STRING,
    ),
    defaults={"type": "update_file", "path": "", "diff": ""},
)
_TOOL_SEARCH = BuiltIn(
    "tool_search",
    "arguments",
    "Finds more tools.",
    object_of({"query": STRING}),
    constants={"execution": "client"},
)
_COMPUTER = BuiltIn(
    "computer",
    None,
    "Acts on a computer's screen, and returns a screenshot.",
    object_of({"actions": {"type": "array", "items": {"anyOf": _COMPUTER_ACTIONS}, "minItems": 1}}),
    constants={"pending_safety_checks": []},
)
_COMPUTER_PREVIEW = replace(
    _COMPUTER, parameters=object_of({"action": {"anyOf": _COMPUTER_ACTIONS}})
)

BUILT_INS = {
    "local_shell": _LOCAL_SHELL,
    "shell": _SHELL,
    "apply_patch": _APPLY_PATCH,
    "tool_search": _TOOL_SEARCH,
    "computer": _COMPUTER,
    "computer_use": _COMPUTER,
    "computer_use_preview": _COMPUTER_PREVIEW,
}
