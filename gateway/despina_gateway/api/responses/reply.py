"""Builds a response, and the events that tell of it."""

import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from despina.errors import RequestError
from despina.protocol.events import ScoredToken
from despina_gateway.api.responses.built_ins import BuiltIn
from despina_gateway.api.responses.objects import (
    CallOutput,
    IncompleteDetails,
    ItemStatus,
    MessageOutput,
    OutputItem,
    OutputText,
    ReasoningOutput,
    ReasoningText,
    Response,
    ResponseFailure,
    ResponseUsage,
)
from despina_gateway.api.responses.request import ResponseRequest
from despina_gateway.api.responses.tools import Toolset
from despina_gateway.errors import openai_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.blocks import BlocksTranslation, ReplyBlock
from despina_gateway.translation.logprobs import token_logprobs
from despina_gateway.translation.replies import new_id, now
from despina_gateway.translation.tools import CustomInput, finished_arguments

_REPEATED_FIELDS = set(Response.model_fields).intersection(ResponseRequest.model_fields) - {
    "model",
    "tools",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text"}


def response_id_of(item_id: str) -> str:
    """An output item's id holds its response's, so that a reference to it can be followed."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseTranslation(BlocksTranslation):
    _response: Response

    def __init__(
        self, body: ResponseRequest, toolset: Toolset, keep: Callable[[Response], Awaitable[bool]]
    ) -> None:
        super().__init__(body.stream)
        self._body = body
        self._toolset = toolset
        self._keep = keep
        self._custom_input = CustomInput()
        self._sequence_numbers = itertools.count()

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        options = self._body.options
        given = options.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
        self._response = Response(
            id=new_id("resp_"),
            created_at=now(),
            model=generation.model_id,
            tools=[tool.as_repeated() for tool in self._body.tools if not tool.is_hosted],
            parallel_tool_calls=options.parallel_tool_calls,
            temperature=given.get("temperature"),
            top_p=given.get("top_p"),
            **{name: getattr(self._body, name) for name in _REPEATED_FIELDS},
        )
        self._tell("response.created", response=self._response)
        self._tell("response.in_progress", response=self._response)

    def opened(self, block: ReplyBlock) -> None:
        self._custom_input = CustomInput()
        item = self._item(block, "in_progress")
        self._tell("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "tool_call":
            self._tell_of(block, "content_part.added", part=_part(block))

    def grew(self, block: ReplyBlock, piece: str, logprobs: list[ScoredToken]) -> None:
        if block.kind != "tool_call":
            scores = {"logprobs": token_logprobs(logprobs)} if block.kind == "text" else {}
            self._tell_of(block, f"{_EVENT_STEMS[block.kind]}.delta", delta=piece, **scores)
        elif (kind := self._toolset.called(block.name).kind) == "function":
            self._tell_of(block, "function_call_arguments.delta", delta=piece)
        elif kind == "custom" and (text := self._custom_input.add(piece)):
            self._tell_of(block, "custom_tool_call_input.delta", delta=text)

    def closed(self, block: ReplyBlock, cut_short: bool) -> None:
        item = self._item(block, "incomplete" if cut_short else "completed")
        if isinstance(item, CallOutput):
            self._tell_of_whole_call(block, item)
        else:
            part = item.content[0]
            done = f"{_EVENT_STEMS[block.kind]}.done"
            self._tell_of(block, done, **part.model_dump(include={"text", "logprobs"}))
            self._tell_of(block, "content_part.done", part=part)
        self._response.output.append(item)
        self._tell("response.output_item.done", output_index=block.index, item=item)

    async def finish(self) -> None:
        response = self._response
        response.usage = ResponseUsage.of(self.statistics)
        if self.last_delta.finish_reason == "length":
            response.status, response.incomplete_details = "incomplete", IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", now()
        response.store = response.store and await self._keep(response)
        self._tell(f"response.{response.status}", response=response)

    def fail(self, error: RequestError) -> None:
        response = self._response
        response.status, response.error = "failed", ResponseFailure(message=error.message)
        response.store = False
        # The SDKs raise on an `error` member; the documented event has the fields at its top.
        fields = {"code": error.code, "message": error.message, "param": error.param}
        self._tell("error", **fields, **openai_error(error))
        self._tell("response.failed", response=response)

    def fill_silence(self) -> None:
        """Codex waits five minutes for an event, and a comment is none."""
        output = list(self._response.output)
        if block := self.open_block:  # A client may take this for the response so far.
            item = self._item(block, "in_progress")
            said = {} if isinstance(item, CallOutput) else {"content": [_part(block)]}
            output.append(item.model_copy(update=said))
        response = self._response.model_copy(update={"output": output})
        self._tell("response.in_progress", response=response)

    def whole(self) -> Response:
        return self._response

    def _item_id(self, block: ReplyBlock) -> str:
        prefix = _ID_PREFIXES[block.kind]
        return f"{prefix}{self._response.id.removeprefix('resp')}_{block.index}"

    def _item(self, block: ReplyBlock, status: ItemStatus) -> OutputItem:
        fields: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.kind == "tool_call":
            return CallOutput(**fields | self._call_members(block, status), call_id=block.call_id)
        fields["content"] = [] if status == "in_progress" else [_part(block)]
        return MessageOutput(**fields) if block.kind == "text" else ReasoningOutput(**fields)

    def _call_members(self, block: ReplyBlock, status: ItemStatus) -> dict[str, Any]:
        tool = self._toolset.called(block.name)
        if isinstance(kind := tool.kind, BuiltIn):
            members = {"type": kind.call_type} | kind.members_of(finished_arguments(block.text))
            # A patch's item cannot be `incomplete`, and half a patch must not pass for whole.
            is_half_a_patch = status == "incomplete" and kind.name == "apply_patch"
            return members | {"status": "in_progress"} if is_half_a_patch else members
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if kind == "custom":
            return named | {"type": "custom_tool_call", "input": self._custom_input.text}
        return named | {"type": "function_call", "arguments": block.text}

    def _tell_of_whole_call(self, block: ReplyBlock, item: CallOutput) -> None:
        match item.model_dump():
            case {"type": "function_call", "name": name, "arguments": arguments}:
                self._tell_of(block, "function_call_arguments.done", name=name, arguments=arguments)
            case {"type": "custom_tool_call", "input": text}:
                self._tell_of(block, "custom_tool_call_input.done", input=text)
            case {"type": "shell_call", "action": {"commands": list(commands)}}:
                for index, command in enumerate(commands):
                    tell = partial(self._tell_of, block, command_index=index)
                    tell("shell_call_command.added", command="")
                    tell("shell_call_command.delta", delta=command)
                    tell("shell_call_command.done", command=command)

    def _tell_of(self, block: ReplyBlock, what: str, /, **fields: Any) -> None:
        if block.kind != "tool_call":
            fields["content_index"] = 0
        item_id = self._item_id(block)
        self._tell(f"response.{what}", item_id=item_id, output_index=block.index, **fields)

    def _tell(self, event: str, /, **fields: Any) -> None:
        self.emit_named(event, sequence_number=next(self._sequence_numbers), **fields)


def _part(block: ReplyBlock) -> OutputText | ReasoningText:
    if block.kind == "reasoning":
        return ReasoningText(text=block.text)
    return OutputText(text=block.text, logprobs=token_logprobs(block.logprobs))
