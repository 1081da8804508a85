"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.dialects import Effort, constrain, offer_to_template
from despina.protocol.limits import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS
from despina.protocol.messages import (
    Content,
    Input,
    Message,
)
from despina.protocol.options import CountOrSentinel, Phrase
from despina_gateway.api.messages.content import TextInput, Turn
from despina_gateway.api.messages.tools import MessagesTool, ToolPolicy
from despina_gateway.translation.blocks import BlocksBody
from despina_gateway.translation.tools import cannot_force, log_left_out


class ThinkingConfig(Input):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: CountOrSentinel | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Input):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Input):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(BlocksBody):
    UNSUPPORTED: ClassVar = BlocksBody.UNSUPPORTED | {
        "container": "this server runs no code",
    }
    SPELLINGS: ClassVar = {
        "stop": "stop_sequences",
        "structured_outputs": "output_config",
        "thinking_token_budget": "thinking",
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = ""
    tools: list[MessagesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    mcp_servers: list[Any] = Field([], description="Hosted, and so left out.")
    tool_choice: ToolPolicy = ToolPolicy(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        None, description="`output_config.format`'s old name."
    )

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        self._translate_tools(options)
        if self._ends_with_prefill():
            options.update(continue_final_message=True, add_generation_prompt=False)
        if output_format := self.output_config.format or self.output_format:
            constrain(options, {"json": output_format.json_schema}, "output_config")
        if self.output_config.effort:
            offer_to_template(options, reasoning_effort=self.output_config.effort)
        if self.thinking:
            offer_to_template(options, enable_thinking=self.thinking.type != "disabled")
            self.set_option(options, "thinking_token_budget", self.thinking.budget_tokens)

    def _translate_tools(self, options: dict[str, Any]) -> None:
        tools = [(offered, offered.as_tool()) for offered in self.tools]
        hosted = [offered for offered, tool in tools if tool is None]
        log_left_out([tool.type for tool in hosted] + ["mcp_servers"] * bool(self.mcp_servers))
        if (forced := self.tool_choice.name) and any(tool.name == forced for tool in hosted):
            raise cannot_force(forced)
        options["tools"] = [tool for _, tool in tools if tool]
        options["tool_choice"] = self.tool_choice.as_choice()
        if self.tool_choice.disable_parallel_tool_use:
            options["parallel_tool_calls"] = False

    def _ends_with_prefill(self) -> bool:
        last = self.messages[-1]
        says = any(isinstance(block, TextInput) and block.text for block in last.content)
        return last.role == "assistant" and says

    def call(self) -> GenerationRequest:
        system = Message(role="system", content=self.system)
        messages = [system] if system.content else []
        messages += [message for turn in self.messages for message in turn.as_messages()]
        if len(messages) > MAX_MESSAGES:
            raise invalid(f"'messages' must come to at most {MAX_MESSAGES:,}.", "messages")
        return GenerationRequest(messages=messages, options=self.options)


class MessagesRequest(CountRequest):
    max_tokens: CountOrSentinel
    stop_sequences: list[Phrase] = Field([], max_length=MAX_STOPS, fail_fast=True)

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        self.set_option(options, "max_tokens", self.max_tokens)
        if self.stop_sequences:
            self.set_option(options, "stop", self.stop_sequences)
