"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.dialects import (
    Effort,
    ToolMode,
    Verbosity,
    offer_to_template,
    set_effort,
    set_verbosity,
)
from despina.protocol.events import Delta, ToolCallDelta
from despina.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from despina.protocol.messages import (
    Content,
    Function,
    FunctionName,
    Input,
    Message,
    Name,
    Tool,
)
from despina.protocol.options import CountOrSentinel
from despina_gateway.api.openapi import documented
from despina_gateway.translation.bodies import expecting, read_body
from despina_gateway.translation.choices import (
    ChoicesBody,
    ChoicesTranslation,
    Envelope,
    PromptFacts,
    ReplyChoice,
)
from despina_gateway.translation.logprobs import ChatLogprobs, token_logprobs
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import Omitted
from despina_gateway.translation.tools import (
    CustomFormat,
    CustomInput,
    allowed_tools,
    cannot_force,
    custom_function,
    log_left_out,
)


def _with_function_tools(messages: Any) -> Any:
    """Rewrites the older `function_call` and its result, and custom calls, as tool calls."""
    if not isinstance(messages, list):
        return messages
    rewritten, call_id = [], None
    for index, message in enumerate(messages):
        match message:
            case {"function_call": dict(function)} if not message.get("tool_calls"):
                call_id = f"call{index:05}"
                message = message | {"tool_calls": [{"id": call_id, "function": function}]}
            case {"role": "function"}:
                message = message | {"role": "tool", "tool_call_id": call_id}
            case {"tool_calls": list(calls)}:
                message = message | {"tool_calls": list(map(_as_function_call, calls))}
        rewritten.append(message)
    return rewritten


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    return call


Messages = Annotated[
    list[Message],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_with_function_tools),
]


class CustomTool(Input):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(Input):
    """A tool, or in `tool_choice` just its name."""

    type: Name = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _has_its_member(self) -> Self:
        if self.type in ("function", "custom") and getattr(self, self.type) is None:
            raise ValueError(f"a tool of the type {self.type} needs '{self.type}'")
        return self

    def as_function(self) -> Function | None:
        """None for a hosted one."""
        if custom := self.custom:
            return custom_function(custom.name, custom.description, custom.format)
        return self.function


class Prediction(Input):
    type: Literal["content"] = "content"
    content: Content


class AllowedTools(Input):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(Input):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ChatToolChoice = Annotated[
    ToolMode | AllowedToolsChoice | ChatTool,
    Field(union_mode="left_to_right"),
    expecting('auto, none, required, or {"type": "function", "function": {"name": "..."}}'),
]


class ChatRequest(ChoicesBody):
    UNSUPPORTED: ClassVar = ChoicesBody.UNSUPPORTED | {
        "audio": "replies are text",
        "echo": "use /v1/completions",
        "moderation": "this server has no moderation model",
        "web_search_options": "offer a search function in tools",
    }
    SPELLINGS: ClassVar = ChoicesBody.SPELLINGS | {"logprobs": "top_logprobs"}

    messages: Messages
    logprobs: bool = Field(False, description="Return each token's logprob.")
    top_logprobs: CountOrSentinel = Field(0, description="And this many alternatives.")
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ChatToolChoice | None = None
    functions: list[Function] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True, description="The older form of `tools`."
    )
    function_call: Annotated[
        Literal["auto", "none"] | FunctionName | None, expecting('auto, none or {"name": "..."}')
    ] = Field(None, description="The older form of `tool_choice`.")
    prediction: Annotated[Prediction | str, expecting('{"content": "..."}')] | None = Field(
        None, description="Text that the reply is expected to resemble."
    )
    reasoning_effort: Effort | None = Field(None, description="Given to the chat template.")
    include_reasoning: bool = Field(True, description="False leaves the thinking out.")
    documents: list[dict[str, Any]] = Field(
        [], fail_fast=True, description="Given to the chat template."
    )
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    verbosity: Verbosity = "medium"

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        if self.top_logprobs and not self.logprobs:
            raise invalid("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        predicted = self.prediction
        options["prediction"] = (
            predicted.content if isinstance(predicted, Prediction) else predicted
        )
        set_effort(options, self.reasoning_effort)
        set_verbosity(options, self.verbosity)
        if self.documents:
            offer_to_template(options, documents=self.documents)
        self._translate_tools(options)

    def _translate_tools(self, options: dict[str, Any]) -> None:
        if self.functions and self.tools:
            raise invalid("Give either 'functions' or 'tools', not both.", "functions")
        if self.function_call and self.tool_choice:
            raise invalid("Give either 'function_call' or 'tool_choice'.", "function_call")
        if self.functions:  # Their reply has room for one call.
            options["parallel_tool_calls"] = False
        log_left_out(tool.type for tool in self.tools if not (tool.function or tool.custom))
        tools = [Tool(function=each) for each in self.functions or _functions_of(self.tools)]
        match self.tool_choice or self.function_call:
            case AllowedToolsChoice(allowed_tools=allowed):
                names = [function.name for function in _functions_of(allowed.tools)]
                options.update(tools=allowed_tools(tools, names), tool_choice=allowed.mode)
            case (
                FunctionName(name=name)
                | ChatTool(function=Function(name=name))
                | ChatTool(custom=CustomTool(name=name))
            ):
                options.update(tools=tools, tool_choice={"function": {"name": name}})
            case ChatTool(type=hosted):
                raise cannot_force(hosted)
            case mode:
                options.update(tools=tools, tool_choice=mode)

    def call(self) -> GenerationRequest:
        return GenerationRequest(messages=self.messages, options=self.options)


def _functions_of(tools: list[ChatTool]) -> list[Function]:
    return [function for tool in tools if (function := tool.as_function())]


class CalledCustom(BaseModel):
    name: Omitted[str] = None
    input: str


class CalledFunction(BaseModel):
    name: Omitted[str] = None
    arguments: str


class ChatToolCall(BaseModel):
    index: Omitted[int] = Field(None, description="Only in a stream.")
    id: Omitted[str] = None
    type: Omitted[Literal["function", "custom"]] = None
    function: Omitted[CalledFunction] = None
    custom: Omitted[CalledCustom] = None


class ChatDelta(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning: Omitted[str] = None
    reasoning_content: Omitted[str] = Field(None, description="The same, under its older name.")
    tool_calls: Omitted[list[ChatToolCall]] = None
    function_call: Omitted[CalledFunction] = Field(None, description="For `functions`.")


class ChatMessage(ChatDelta):
    content: str | None
    refusal: None = None


class ChatChoice(ReplyChoice):
    message: Omitted[ChatMessage] = Field(None, description="In a plain reply.")
    delta: Omitted[ChatDelta] = Field(None, description="In a stream.")
    logprobs: ChatLogprobs | None


class ChatCompletion(PromptFacts, Envelope):
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class _ChatTranslation(ChoicesTranslation[ChatChoice]):
    ID_PREFIX = "chatcmpl-"

    def __init__(self, body: ChatRequest) -> None:
        super().__init__(body)
        self._include_reasoning = body.include_reasoning
        self._told_of_prompt = False
        self._has_functions = bool(body.functions)
        self._custom_names = {tool.custom.name for tool in body.tools if tool.custom}
        #: By the choice's index and the call's.
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}

    def choice(self, index: int, delta: Delta, is_first: bool) -> ChatChoice:
        reasoning = delta.reasoning if delta.reasoning and self._include_reasoning else None
        said: dict[str, Any] = {
            "role": "assistant" if is_first else None,
            "content": delta.text or ("" if is_first and not delta.tool_calls else None),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        fields = self.choice_fields(index, delta)
        if not self._has_functions:
            said["tool_calls"] = [self._tool_call(index, c) for c in delta.tool_calls or []] or None
        elif calls := delta.tool_calls:
            arguments = "".join(call.arguments for call in calls)
            said["function_call"] = CalledFunction(name=calls[0].name, arguments=arguments)
        if self._has_functions and delta.finish_reason == "tool_calls":
            fields["finish_reason"] = "function_call"
        return ChatChoice(
            message=None if self.stream else ChatMessage(**said),
            delta=ChatDelta(**said) if self.stream else None,
            logprobs=self._logprobs(delta),
            **fields,
        )

    def envelope(self, choices: list[ChatChoice], **fields: Any) -> ChatCompletion:
        if not (self._told_of_prompt or "prompt_progress" in fields):
            self._told_of_prompt = True
            fields |= self.prompt_facts(0, self.options.prompt_logprobs)
        return ChatCompletion(
            object="chat.completion.chunk" if self.stream else "chat.completion",
            choices=choices,
            **fields,
        )

    def fill_silence(self) -> None:
        """Agents wait for a chunk, and see no comment. A benchmark would take one for a token."""
        if not self.options.tools or self.options.n > 1:
            super().fill_silence()
            return
        choices = [self.next_choice(0, Delta(type="delta", id=""))]
        self.emit(ChatCompletion(object="chat.completion.chunk", choices=choices, **self.header))

    def _tool_call(self, choice: int, call: ToolCallDelta) -> ChatToolCall:
        shown = ChatToolCall(index=call.index if self.stream else None, id=call.id)
        if call.name in self._custom_names:
            self._custom_inputs[choice, call.index] = CustomInput()
        if custom_input := self._custom_inputs.get((choice, call.index)):
            shown.custom = CalledCustom(name=call.name, input=custom_input.add(call.arguments))
        else:
            shown.function = CalledFunction(name=call.name, arguments=call.arguments)
        if call.id:
            shown.type = "custom" if shown.custom else "function"
        return shown

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if self.options.logprobs is None:
            return None
        return ChatLogprobs(content=token_logprobs(delta.logprobs or [], self.tokens_as_ids))


@documented(body=ChatRequest, reply=ChatCompletion, streams=True)
async def create_chat_completion(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in the shape of OpenAI's chat API."""
    body = await read_body(request, ChatRequest)
    return await relay(request, body, [body.call()], _ChatTranslation(body))


routes = [web.post("/v1/chat/completions", create_chat_completion)]
