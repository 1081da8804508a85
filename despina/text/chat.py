"""Writes a conversation as the prompt that the model was trained on."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from despina.errors import RequestError, SetupError, invalid, quoted
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions
from despina.settings import DecoderSettings
from despina.text import conversation
from despina.text.conversation import Turn
from despina.text.escaping import Escape, escape_within
from despina.text.template import BUILT_IN_NAMES, Template
from despina.text.tools.fallback import with_tool_prompt
from despina.text.tools.formats import tool_formats

_RESERVED = BUILT_IN_NAMES | {"messages", "tools", "add_generation_prompt"}

# A made-up conversation, to see what a template does with a system message and with tools.
_QUESTION = {"role": "user", "content": "Hello"}
_SYSTEM = conversation.system_turn("probe_instructions")
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_offered",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A word."}},
            "required": ["x"],
        },
    },
}
_CALLED = {"name": "probe_called", "arguments": {"x": "y"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": _CALLED}],
}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    options: GenerationOptions
    system_prompt: str | None = None


class ChatWriter:
    """A model's templates, and what they turned out to support."""

    def __init__(
        self, templates: dict[str, Template], settings: DecoderSettings, tokens: dict[str, str]
    ) -> None:
        self._default = templates["default"]
        self._for_tools = templates.get("tool_use", self._default)
        self.keywords = self._default.keywords | self._for_tools.keywords
        self._reserved = _RESERVED | tokens.keys()
        if taken := _RESERVED & settings.default_chat_template_kwargs.keys():
            raise SetupError(f"--default-chat-template-kwargs cannot set {quoted(min(taken))}.")
        self._variables = {"documents": None, **tokens, **settings.default_chat_template_kwargs}

        with_system = self._probe([_SYSTEM, _QUESTION], None)
        self._refuses_system = not with_system and bool(self._probe([_QUESTION], None))
        self._drops_system = _SYSTEM["content"] not in with_system
        candidates = tool_formats(settings.tool_call_parser)
        sample = self._probe([_QUESTION, _CALL], [_TOOL])
        shown = [form for form in candidates if form.shows_call(sample, "probe_called")]
        self.tool_format = (shown or candidates)[0]
        is_understood = bool(shown) or settings.tool_call_parser != "auto"
        self._knows_tools = is_understood and "probe_offered" in sample

    def write(self, chat: Chat, escape: Escape = str) -> str:
        """The prompt, with `escape` applied to every string that the caller chose."""
        options = chat.options
        self._check(options)
        offered = [] if options.tool_choice == "none" else options.tools
        tools = [
            {
                "type": "function",
                "function": {
                    key: escape_within(value, escape)
                    for key, value in tool.function.model_dump(exclude_none=True).items()
                },
            }
            for tool in offered
        ]
        turns = self._turns(chat, tools, escape)
        variables = self._variables | {
            name: escape_within(value, escape)
            for name, value in options.chat_template_kwargs.items()
        }
        variables |= {
            "messages": turns,
            "tools": tools if tools and self._knows_tools else None,
            "add_generation_prompt": options.add_generation_prompt,
        }
        template = self._for_tools if variables["tools"] else self._default
        if options.continue_final_message:
            return _render_unfinished(template, variables)
        return template.render(variables)

    def _turns(self, chat: Chat, tools: list[dict[str, Any]], escape: Escape) -> list[Turn]:
        turns = conversation.as_turns(chat.messages, escape, self.tool_format.has_short_ids)
        is_altered = False
        if "developer" not in self.keywords:
            for turn in turns:
                if turn["role"] == "developer":
                    turn["role"], is_altered = "system", True
        if not self._knows_tools:
            turns = with_tool_prompt(turns, tools, self.tool_format)
            is_altered |= bool(tools)
        if chat.system_prompt is not None:
            turns, is_altered = [conversation.system_turn(escape(chat.system_prompt)), *turns], True
        if is_altered:
            turns = conversation.join_leading_system_turns(turns)
        # What the template itself can render is left exactly as the caller sent it.
        if self._refuses_system or (is_altered and self._drops_system):
            return conversation.without_system_role(turns)
        return turns

    def _check(self, options: GenerationOptions) -> None:
        if taken := self._reserved & options.chat_template_kwargs.keys():
            raise invalid(
                f"chat_template_kwargs cannot set {quoted(min(taken))}, which the server sets.",
                "chat_template_kwargs",
            )
        asks_for_header = "add_generation_prompt" in options.model_fields_set
        if options.continue_final_message and asks_for_header and options.add_generation_prompt:
            raise invalid(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )

    def _probe(self, turns: list[Turn], tools: list[Any] | None) -> str:
        template = self._for_tools if tools else self._default
        given = {"messages": turns, "tools": tools, "add_generation_prompt": False}
        try:
            return template.render(self._variables | given)
        except RequestError:
            return ""


def _render_unfinished(template: Template, variables: dict[str, Any]) -> str:
    """Renders up to the end of the last message's text."""
    *earlier, last = variables["messages"]
    mark = secrets.token_hex(16)
    marked = [*earlier, last | {"content": f"{last['content']}{mark} "}]
    text = template.render(variables | {"messages": marked, "add_generation_prompt": False})
    before, found, after = text.rpartition(mark)
    if not found:
        raise invalid(
            "The chat template leaves out the last message, so it cannot be continued.",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
