"""A model's text side: from a request to its prompt, grammar and readers."""

import codecs
import hashlib
import itertools
import re
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

from despina.errors import check_token_ids, invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions, StructuredOutputs
from despina.settings import DecoderSettings
from despina.text.chat import Chat, ChatWriter
from despina.text.constraint import GrammarCompiler
from despina.text.images import for_images
from despina.text.infill import InfillWriter, find_markers
from despina.text.masks import Constraint
from despina.text.patterns import one_of
from despina.text.prompts import PromptEncoder
from despina.text.reader import ReplyFormat, ReplyReader
from despina.text.set_ending import SetEnding
from despina.text.sets import SetMap, find_sets, with_sets_marked
from despina.text.template import find_templates
from despina.text.thinking import THINK, ThinkFormat, Thinking, ThoughtSplitter, think_format
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import ToolUse, call_id
from despina.text.tools.formats import ToolFormat, tool_formats
from despina.text.tools.schemas import AnswerSchema

_MAX_CACHED_SPELLINGS = 8


@dataclass
class PreparedPrompt:
    """A request's prompt, and what its choices need. All that is slow has been done."""

    token_ids: list[int]
    end_think_token_ids: list[int]
    _tokenizer: Tokenizer
    _options: GenerationOptions
    _think_format: ThinkFormat | None
    thinking: Thinking | None
    _tools: ToolUse | None
    _constraint: Constraint | None
    #: Tokens that end a reply to this prompt, besides the model's usual ones.
    end_token_ids: frozenset[int]
    thinking_budget: int | None
    _answer_sets: SetMap | None
    _spellings: Callable[[tuple[str, ...]], list[list[int]]]
    _reader_numbers: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        self._format = ReplyFormat(
            self._tokenizer,
            self._options,
            self._find_hidden_ids(),
            self.thinking,
            self._tools,
            self._answer_sets,
        )
        # Ids repeat with the request, but differ between the turns of a conversation.
        prompt = array("i", self.token_ids if self._tools else [])
        self._id_source = f"{self._options.seed} {hashlib.sha256(prompt).hexdigest()}"

    def new_thought_follower(self) -> Callable[[list[int]], bool] | None:
        """Takes a reply's next tokens, and says if it is thinking. None if it never could be."""
        if (form := self._think_format) is None:
            return None
        splitter = ThoughtSplitter(self.thinking or Thinking(form.start, form.end, is_open=False))
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        def is_thinking_after(token_ids: list[int]) -> bool:
            for token_id in token_ids:
                splitter.push(utf8.decode(self._tokenizer.token_bytes(token_id)))
            return splitter.is_thinking

        return is_thinking_after

    def new_constraint(self) -> Constraint | None:
        if self._constraint is None:
            return None
        if not self._format.has_sets:
            return self._constraint.fork()
        comma_ids = [run[0] for run in self._spellings((",",)) if len(run) == 1]
        return self._constraint.fork(then=SetEnding(self._format, comma_ids))

    def new_reader(self) -> ReplyReader:
        source = f"{self._id_source} {next(self._reader_numbers)}"
        is_short = bool(self._tools and self._tools.form.has_short_ids)
        ids = (call_id(f"{source} {index}", is_short) for index in itertools.count())
        return ReplyReader(self._format, ids)

    def _find_hidden_ids(self) -> set[int]:
        """The special tokens to skip: all but the markers that the splitters must see."""
        if not self._options.skip_special_tokens:
            return set()
        markers = _marker_text(self._tools.form if self._tools else None, self.thinking)
        specials = self._tokenizer.special_tokens
        return {token_id for token_id, text in specials.items() if text not in markers}


class TextModel:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        writer: ChatWriter | None,
        think: ThinkFormat | None,
        eos_token_ids: Sequence[int],
    ) -> None:
        self.tokenizer = tokenizer
        self._writer = writer
        #: None if the model has no chat template.
        self.traits = writer.traits if writer else None
        self._think = think
        self.spellings = lru_cache(_MAX_CACHED_SPELLINGS)(self._find_spellings)
        text = _marker_text(self.traits.tool_format if self.traits else None, think)
        markers = {token for token in tokenizer.special_tokens.values() if token in text}
        if writer:
            tokenizer.find_tags(f"{text} {writer.source}")
        self._grammars = GrammarCompiler(tokenizer, eos_token_ids, markers)

    @classmethod
    def load(
        cls,
        folder: Path,
        settings: DecoderSettings,
        eos_token_ids: Sequence[int],
        image_token_id: int | None = None,
        model_type: str = "",
    ) -> Self:
        tool_formats(settings.tool_call_parser)  # A wrong name is an error even with no template.
        tokenizer = Tokenizer.load(folder, model_type)
        templates = find_templates(folder, settings.chat_template)
        if image_token_id is not None:
            templates = for_images(templates, tokenizer, image_token_id)
        writer, source = None, ""
        if "default" in templates:
            writer = ChatWriter(templates, settings, tokenizer.named_tokens)
            source = templates["default"].source
        think = think_format(settings.reasoning_parser, source)
        return cls(tokenizer, writer, think, eos_token_ids)

    @property
    def has_chat_template(self) -> bool:
        return self._writer is not None

    @property
    def can_think(self) -> bool:
        return self._think is not None

    @property
    def can_infill(self) -> bool:
        return find_markers(self.tokenizer) is not None

    def describe_formats(self) -> str:
        """For the log at start-up."""
        if (traits := self.traits) is None:
            return "no chat template, so it takes only raw prompts"
        tools = f"tool format {traits.tool_format.names[0]}"
        if not traits.knows_tools:
            tools = f"the template has no known tool format, so a fallback prompt teaches {tools}"
        reasoning = "no reasoning format"
        if think := self._think:
            reasoning = f"reasoning format {think.names[0]} ({think.start.strip()})"
        return f"{tools}; {reasoning}"

    def warm_up(self) -> None:
        """Builds what the first grammar needs. That holds the GIL, so do it before streams run."""
        self._grammars.warm_up()

    def prepare(
        self, request: GenerationRequest, max_prompt_tokens: int, system_prompt: str | None = None
    ) -> PreparedPrompt:
        """May be slow, so it belongs on a worker thread. The caller checks the exact length."""
        options = request.options
        check_token_ids(
            options.end_think_token_ids or [], "end_think_token_ids", self.tokenizer.vocab_size
        )
        encoder = PromptEncoder(self.tokenizer, options, max_prompt_tokens)
        tools, text, end_token_ids = None, None, frozenset[int]()
        if request.messages is None:
            assert request.prompt is not None
            if request.infill:
                infill = InfillWriter.of(self.tokenizer)
                token_ids = encoder.encode_infill(request.prompt, request.infill, infill)
                end_token_ids = infill.end_token_ids
            else:
                token_ids = encoder.encode_raw(request.prompt, system_prompt)
        else:
            writer = self._chat_writer()
            tools = ToolUse.of(options, writer.traits.tool_format)
            chat = Chat(request.messages, options, system_prompt)
            text, token_ids = encoder.encode_chat(chat, writer)
        if not token_ids:
            raise invalid("The prompt is empty. Give at least one token.", "prompt")

        think = self._think or (THINK if options.in_think_mode else None)
        thinking = self._thinking(request, text, think)
        answer, sets = _with_sets(options.structured_outputs)
        opening = _opened_answer(request, text, think) if answer else ""
        if opening and sets:
            raise invalid(
                "An answer whose schema has uniqueItems cannot be continued. Drop one of them.",
                "continue_final_message",
            )
        if opening and tools and not tools.is_required:
            tools = None  # The caller has chosen the answer over a call.
        constraint = self._grammars.compile(answer, tools, thinking, options.cache_salt)
        if constraint and opening and not tools:
            constraint = constraint.starting_after(self.tokenizer.encode_inner(opening))
            if constraint is None:
                raise invalid(
                    "The last message does not begin a reply in the output format, so it cannot "
                    "be continued in it.",
                    "continue_final_message",
                )
        budget = options.thinking_token_budget
        # Many templates have no switch, and some models think in spite of theirs.
        if thinking and text and self._chat_writer().forbids_thinking(options):
            budget = budget if options.in_think_mode else 0
        end_ids = self.tokenizer.encode_inner(think.end) if think else []
        return PreparedPrompt(
            token_ids,
            options.end_think_token_ids or end_ids,
            self.tokenizer,
            options,
            think,
            thinking,
            tools,
            constraint,
            end_token_ids,
            budget,
            sets,
            self.spellings,
        )

    def task_prefixes(self, system_prompt: str) -> list[list[int]]:
        """The tokens that raw prompts, and chats, start with under this system prompt."""
        prefixes = [self.tokenizer.encode(system_prompt)]
        if self._writer:
            options = GenerationOptions()
            encoder = PromptEncoder(self.tokenizer, options, sys.maxsize)
            chats = (Chat([Message(role="user", content=c)], options, system_prompt) for c in "A1")
            first, second = (encoder.encode_chat(chat, self._writer)[1] for chat in chats)
            differ = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
            prefixes.append(first[: next(differ, 0)])
        return [prefix for prefix in prefixes if prefix]

    def word_token_ids(self, word: str) -> list[list[int]]:
        """The word's tokens without and with a space before it."""
        bare = word.lstrip() or word
        return [ids for text in (bare, f" {bare}") if (ids := self.tokenizer.encode_inner(text))]

    def _find_spellings(self, texts: tuple[str, ...]) -> list[list[int]]:
        """Each token that holds one of the texts, and each text's own run of tokens."""
        tokenizer, wanted = self.tokenizer, re.compile(one_of(texts).encode())
        ids = range(tokenizer.vocab_size) if texts else ()
        holders = [[each] for each in ids if wanted.search(tokenizer.token_bytes(each))]
        return holders + [run for text in texts if (run := tokenizer.encode_inner(text))]

    def _chat_writer(self) -> ChatWriter:
        if self._writer is None:
            raise invalid(
                "This model has no chat template. Send a raw prompt, or serve the model with "
                "--chat-template.",
                "messages",
            )
        return self._writer

    def _thinking(
        self, request: GenerationRequest, chat_text: str | None, think: ThinkFormat | None
    ) -> Thinking | None:
        """The think block to expect. A raw prompt has one only if the caller says so."""
        options = request.options
        if think is None:
            return None
        end = think.end
        if options.end_think_token_ids:
            spelled = b"".join(map(self.tokenizer.token_bytes, options.end_think_token_ids))
            text = spelled.decode(errors="replace")
            end = text.strip("\n") or text or end
        if options.in_think_mode:
            return Thinking(think.start, end, True, think.headers)
        if chat_text is None:
            return None
        if options.continue_final_message and request.messages:
            last = request.messages[-1].content
            is_open = last.lstrip().startswith(think.start) and end not in last
            return Thinking("", end, is_open=True) if is_open else None
        ending = chat_text.rstrip()
        # Where headers part the messages, every prompt ends as a think block does.
        if ending.endswith(think.end) and not think.headers:
            return None  # The template wrote an empty block, to turn thinking off.
        is_open = ending.endswith(think.start.rstrip())
        # An answer in a given format is that format's alone.
        is_wrapped = think.wraps_answer and not options.structured_outputs
        return Thinking(think.start, end, is_open, think.headers, is_wrapped)


def _with_sets(answer: StructuredOutputs | None) -> tuple[StructuredOutputs | None, SetMap | None]:
    if answer is None or answer.json_schema is None:
        return answer, None
    schema = with_sets_marked(answer.json_schema)
    return answer.model_copy(update={"json_schema": schema}), find_sets(AnswerSchema(schema))


def _marker_text(tools: ToolFormat | None, think: ThinkFormat | Thinking | None) -> str:
    """The special tokens that are in this text are read as text, by grammars and splitters."""
    parts = (think.start, think.end, *think.headers) if think else ()
    return " ".join((tools.all_text if tools else "", *parts))


def _opened_answer(
    request: GenerationRequest, prompt: str | None, think: ThinkFormat | None
) -> str:
    """The start of the answer, if the caller wrote one for the model to continue."""
    if not (request.options.continue_final_message and request.messages and prompt):
        return ""
    last = request.messages[-1]
    # The template may have trimmed it.
    opening = last.content if prompt.endswith(last.content.lstrip()) else last.content.rstrip()
    if think and opening.lstrip().startswith(think.start):
        opening = opening.partition(think.end)[2]
    return opening.lstrip() if last.role == "assistant" else ""
