"""Writes a conversation as the prompt that the model was trained on."""

import re
import secrets
from collections.abc import Iterator, Sequence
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
from despina.text.tools.fallback import with_calls_as_text, with_results_as_text, with_tool_prompt
from despina.text.traits import TemplateTraits

Json = dict[str, Any]

_RESERVED = BUILT_IN_NAMES | {"messages", "tools", "add_generation_prompt"}

#: Applied one after another, until the template takes the conversation.
_REPAIRS = (
    conversation.with_one_system_turn,
    conversation.with_neighbours_joined,
    conversation.with_user_first,
    conversation.with_answers_after_results,
)
#: What templates call the variable that turns thinking on and off, besides `enable_thinking`.
_THINKING_SWITCHES = ("thinking", "think", "enable_reasoning", "reasoning")
_RESULT_TAGS = re.compile("(</?tool_response>)")
#: Some templates fail on a tool that lacks one of these.
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    options: GenerationOptions
    system_prompt: str | None = None
    escape_tags: Escape = str

    def with_tags_escaped(self, role: str, text: str) -> str:
        if role not in ("user", "tool"):
            return text
        # A client that declares no tools may write their results itself, as Qwen-Agent does.
        parts = _RESULT_TAGS.split(text) if role == "user" and not self.options.tools else [text]
        return "".join(part if at % 2 else self.escape_tags(part) for at, part in enumerate(parts))


class ChatWriter:
    """A model's templates, and what they turned out to support."""

    def __init__(
        self, templates: dict[str, Template], settings: DecoderSettings, tokens: dict[str, str]
    ) -> None:
        self._default = templates["default"]
        self._for_tools = templates.get("tool_use", self._default)
        self.keywords = self._default.keywords | self._for_tools.keywords
        self.source = self._default.source + self._for_tools.source
        self._reserved = _RESERVED | tokens.keys()
        if taken := _RESERVED & settings.default_chat_template_kwargs.keys():
            raise SetupError(f"--default-chat-template-kwargs cannot set {quoted(min(taken))}.")
        self._variables = {"documents": None, **tokens}
        self._switches = [name for name in _THINKING_SWITCHES if self._is_switch(name)]
        self._variables |= self._with_switches(settings.default_chat_template_kwargs)
        self.traits = TemplateTraits.find(self._probe, settings.tool_call_parser)

    def write(self, chat: Chat, escape: Escape = str) -> str:
        """The prompt, with `escape` applied to every string that the caller chose."""
        options = chat.options
        self._check(options)
        variables = self._variables | {
            name: escape_within(value, escape)
            for name, value in self._with_switches(options.chat_template_kwargs).items()
        }
        variables["add_generation_prompt"] = options.add_generation_prompt
        refusals = []
        for turns, tools in self._versions(chat, escape):
            given = variables | {"messages": turns, "tools": tools or None}
            try:
                text = self._render(given, options)
            except RequestError as refusal:
                refusals.append(refusal)
                continue
            has_documents = options.chat_template_kwargs.get("documents")
            if has_documents and text == self._render(given | {"documents": None}, options):
                raise invalid(
                    "This model's chat template ignores documents. Put them in a message.",
                    "documents",
                )
            return text
        raise refusals[0]

    def forbids_thinking(self, options: GenerationOptions) -> bool:
        for variables in (self._with_switches(options.chat_template_kwargs), self._variables):
            for name in (*self._switches, "enable_thinking"):
                if name in variables:
                    return variables[name] is False
        return False

    def _is_switch(self, name: str) -> bool:
        """Many templates have a variable of such a name for a message's reasoning."""
        question = [{"role": "user", "content": "Hello"}]
        on, off = (
            self._probe(question, None, add_generation_prompt=True, **{name: value})
            for value in (True, False)
        )
        return bool(on and off) and on != off and on.count("True") == off.count("True")

    def _with_switches(self, variables: dict[str, Any]) -> dict[str, Any]:
        if "enable_thinking" not in variables:
            return variables
        return dict.fromkeys(self._switches, variables["enable_thinking"]) | variables

    def _render(self, variables: dict[str, Any], options: GenerationOptions) -> str:
        template = self._for_tools if variables["tools"] else self._default
        if options.continue_final_message:
            return _render_unfinished(template, variables)
        return template.render(variables)

    def _versions(self, chat: Chat, escape: Escape) -> Iterator[tuple[list[Turn], list[Json]]]:
        """Turns and tools for the template, starting with those closest to what was sent."""
        offered = [] if chat.options.tool_choice == "none" else chat.options.tools
        functions = [
            {
                key: escape_within(value, escape)
                for key, value in tool.function.model_dump(
                    exclude_none=True, exclude={"input_grammar"}
                ).items()
            }
            for tool in offered
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        if self.traits.knows_tools:
            completed = [
                tool | {"function": function | _TOOL_DEFAULTS | function}
                for tool, function in zip(tools, functions, strict=True)
            ]
            for turns in _repaired(self._turns(chat, escape, None)):
                yield turns, tools
                if completed != tools:
                    yield turns, completed
        # A template that cannot list one of the tools must not fail the request either.
        if tools or not self.traits.knows_tools:
            for turns in _repaired(self._turns(chat, escape, tools)):
                yield turns, []

    def _turns(self, chat: Chat, escape: Escape, fallback_tools: list[Json] | None) -> list[Turn]:
        traits = self.traits
        form = traits.tool_format
        turns = conversation.as_turns(
            chat.messages, escape, chat.with_tags_escaped, form.has_short_ids, traits.reasoning_key
        )
        is_altered = False
        if "developer" not in self.keywords:
            for turn in turns:
                if turn["role"] == "developer":
                    turn["role"], is_altered = "system", True
        if fallback_tools is None:
            turns = self._with_readable_calls(turns)
        else:
            turns = with_tool_prompt(turns, fallback_tools, form)
            is_altered |= bool(fallback_tools)
        if chat.system_prompt is not None:
            turns, is_altered = [conversation.system_turn(escape(chat.system_prompt)), *turns], True
        if is_altered:
            turns = conversation.join_leading_system_turns(turns)
        # What the template itself can render is left exactly as the caller sent it.
        if traits.refuses_system or (is_altered and traits.drops_system):
            return conversation.without_system_role(turns)
        return conversation.with_one_system_turn(turns) if traits.drops_late_system else turns

    def _with_readable_calls(self, turns: list[Turn]) -> list[Turn]:
        """Earlier calls and results, in a shape from which the template loses nothing."""
        traits = self.traits
        if not traits.shows_calls:
            turns = [with_calls_as_text(turn, traits.tool_format) for turn in turns]
        elif not traits.shows_parallel_calls:
            turns = conversation.with_single_calls(turns)
        if not traits.takes_text_beside_reasoning:
            turns = [conversation.with_text_in_reasoning(t, traits.reasoning_key) for t in turns]
        return turns if traits.shows_results else with_results_as_text(turns)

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

    def _probe(self, turns: list[Turn], tools: list[Any] | None, **variables: Any) -> str:
        template = self._for_tools if tools else self._default
        given = {"messages": turns, "tools": tools, "add_generation_prompt": False}
        try:
            return template.render(self._variables | given | variables)
        except RequestError:
            return ""


def _repaired(turns: list[Turn]) -> Iterator[list[Turn]]:
    yield turns
    for repair in _REPAIRS:
        if (changed := repair(turns)) != turns:
            yield (turns := changed)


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
