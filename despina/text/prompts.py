"""Encodes a raw prompt or a chat, without spending long on one that cannot fit."""

from collections.abc import Sequence
from dataclasses import replace

from despina.errors import check_token_ids, context_length_error, invalid
from despina.protocol.calls import Infill
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions
from despina.text.chat import Chat, ChatWriter
from despina.text.escaping import Escape, split_rendered
from despina.text.infill import InfillWriter
from despina.text.tokenizer import Tokenizer

_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_THINKING_VARIABLES = {"enable_thinking", "reasoning_effort"}

#: A text up to this long is tokenized even if it cannot fit, so that its error has a true count.
_ALWAYS_COUNTED_CHARS = 2**19
#: Far more than a cut through a word ever adds.
_MOST_TOKENS_FROM_A_CUT = 256


class PromptEncoder:
    """Serves one request. What it returns may still be somewhat over `max_tokens`."""

    def __init__(self, tokenizer: Tokenizer, options: GenerationOptions, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._max_tokens = max_tokens
        # Any longer text has too many tokens.
        self._max_chars = max(_ALWAYS_COUNTED_CHARS, max_tokens * tokenizer.longest_token_chars)
        self._keeps_tail = options.truncate_prompt_tokens is not None

    def encode_raw(self, prompt: str | list[int], system_prompt: str | None) -> list[int]:
        self._refuse_chat_options()
        adds_bos = self._options.add_special_tokens
        prefix = [] if system_prompt is None else self._tokenizer.encode(system_prompt, adds_bos)
        if isinstance(prompt, list):
            check_token_ids(prompt, "prompt", self._tokenizer.vocab_size)
            return prefix + prompt
        if self._keeps_tail:
            prompt = prompt[-self._max_chars :]
        self._check_length(len(prompt))
        prompt = prompt[self._num_surplus_chars(prompt) :]
        # A client that applied the chat template itself has already written the BOS.
        if (bos := self._tokenizer.named_tokens.get("bos_token")) and prompt.startswith(bos):
            adds_bos = False
            if prefix[:1] == self._tokenizer.encode(bos, add_special_tokens=False):
                prompt = prompt.removeprefix(bos)
        return prefix + self._tokenizer.encode(prompt, adds_bos and not prefix)

    def encode_infill(
        self, prefix: str | list[int], infill: Infill, writer: InfillWriter
    ) -> list[int]:
        self._refuse_chat_options()
        for name in ("truncate_prompt_tokens", "task_id"):
            if getattr(self._options, name) is not None:
                raise invalid(f"{name} cannot be used to fill in the middle. Leave it out.", name)
        if isinstance(prefix, list):
            check_token_ids(prefix, "prompt", self._tokenizer.vocab_size)
        self._check_length(len(prefix) + len(infill.suffix))
        return writer.encode(prefix, infill, self._options, self._max_tokens)

    def encode_chat(self, chat: Chat, writer: ChatWriter) -> tuple[str, list[int]]:
        """The prompt's text and its tokens."""
        if self._keeps_tail:
            chat = replace(chat, messages=_keep_tail(chat.messages, self._max_chars))
        self._check_length(sum(len(message.content) for message in chat.messages))
        text = writer.write(chat)
        # The template's own words and the tools come on top of what truncation kept.
        self._check_length(len(text), slack=self._max_chars)
        num_surplus = self._num_surplus_chars(text)

        def render(escape: Escape, escape_tags: Escape) -> str:
            return writer.write(replace(chat, escape_tags=escape_tags), escape)

        parts = split_rendered(text, render, writer.keywords, self._tokenizer)
        if parts is None:
            return text, self._tokenizer.encode(text[num_surplus:], add_special_tokens=False)
        return text, self._tokenizer.encode_parts(_without_first(parts, num_surplus))

    def _check_length(self, num_chars: int, slack: int = 0) -> None:
        if num_chars > self._max_chars + slack:
            fewest = -(-num_chars // self._tokenizer.longest_token_chars)
            raise context_length_error(fewest, self._max_tokens, is_exact=False)

    def _num_surplus_chars(self, text: str) -> int:
        """Those at its start that truncation is sure to drop. Without truncation, it refuses.

        A long text is counted in pieces, since millions of ids at once hold the GIL.
        """
        fewest = 0
        for end in range(len(text), _ALWAYS_COUNTED_CHARS, -_ALWAYS_COUNTED_CHARS):
            start = end - _ALWAYS_COUNTED_CHARS
            fewest += len(self._tokenizer.encode(text[start:end], False)) - _MOST_TOKENS_FROM_A_CUT
            if fewest > self._max_tokens:
                if self._keeps_tail:
                    return start
                raise context_length_error(fewest, self._max_tokens, is_exact=False)
        return 0

    def _refuse_chat_options(self) -> None:
        options, fields = self._options, GenerationOptions.model_fields
        given = [name for name in _CHAT_OPTIONS if getattr(options, name) != fields[name].default]
        variables = options.chat_template_kwargs
        # Editors turn thinking off in every request, and a raw prompt asks for none.
        if variables.get("enable_thinking") is False and variables.keys() <= _THINKING_VARIABLES:
            given.remove("chat_template_kwargs")
        if options.tool_choice not in ("auto", "none"):
            given.append("tool_choice")
        if given:
            name = given[0]
            raise invalid(f"{name} needs messages, but this request has a raw prompt.", name)


def _keep_tail(messages: Sequence[Message], num_chars: int) -> list[Message]:
    """The same messages, emptied of all but the last `num_chars` characters."""
    kept = []
    for message in reversed(messages):
        content = message.content[max(0, len(message.content) - num_chars) :]
        kept.append(message.model_copy(update={"content": content}))
        num_chars -= len(content)
    return kept[::-1]


def _without_first(parts: list[str], num_chars: int) -> list[str]:
    """Of texts with a token between each two. No token is cut."""
    for at in range(0, len(parts) - 1, 2):
        if num_chars < (size := len(parts[at]) + len(parts[at + 1])):
            return [parts[at][num_chars:], *parts[at + 1 :]]
        num_chars -= size
    return [parts[-1][num_chars:]]
