"""POST /v1/completions."""

from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest, Infill
from despina.protocol.events import Delta, ScoredToken
from despina.protocol.limits import MAX_CHOICES
from despina.protocol.options import TokenIds
from despina_gateway.api.openapi import documented
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.bodies import expecting, read_body
from despina_gateway.translation.choices import (
    ChoicesBody,
    ChoicesTranslation,
    Envelope,
    PromptFacts,
    ReplyChoice,
)
from despina_gateway.translation.logprobs import LegacyLogprobs, legacy_logprobs, text_offsets
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import Omitted, new_id

MAX_PROMPTS = MAX_CHOICES
MAX_TOTAL_CHOICES = 1024

# These describe one run, and a reply has one place for each.
_ONE_PROMPT_OPTIONS = ("return_timings", "gen_timeline", "calculate_loss", "return_choice_probs")


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


Prompt = Annotated[str | TokenIds, expecting("text, or a list of token ids from 0 to 2**31")]
Prompts = Annotated[
    list[Prompt],
    Field(max_length=MAX_PROMPTS, fail_fast=True),
    BeforeValidator(_as_batch, json_schema_input_type=str | TokenIds | list[str | TokenIds]),
]


class CompletionRequest(ChoicesBody):
    UNSUPPORTED: ClassVar = ChoicesBody.UNSUPPORTED | {
        "tools": "use /v1/chat/completions",
    }

    prompt: Prompts = Field(description="Text, token ids, or a list of either.")
    suffix: str = Field("", description="The text that the reply is to lead up to.")
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the reply.")

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        if options.get("logprobs") is False:  # Chat's spelling of "none", which is not 0.
            del options["logprobs"]

    def calls(self) -> list[GenerationRequest]:
        self._check_batch()
        if self.suffix and self.echo:
            raise invalid("'echo' cannot go with 'suffix'. Drop one of them.", "echo")
        infill = Infill(suffix=self.suffix) if self.suffix else None
        options = self.options
        if self.echo and options.logprobs is not None:
            num_top = max(options.logprobs, options.prompt_logprobs or 0)
            options = options.model_copy(update={"prompt_logprobs": num_top})
        batch_id = new_id("batch-") if len(self.prompt) > 1 else None
        return [
            GenerationRequest(
                prompt=prompt, infill=infill, options=options, echo=self.echo, batch_id=batch_id
            )
            for prompt in self.prompt
        ]

    def _check_batch(self) -> None:
        if len(self.prompt) * self.options.n > MAX_TOTAL_CHOICES:
            raise invalid(f"'n' times the prompts must be at most {MAX_TOTAL_CHOICES:,}.", "n")
        for name in _ONE_PROMPT_OPTIONS:
            if len(self.prompt) > 1 and getattr(self.options, name):
                raise invalid(f"'{name}' cannot go with several prompts. Send each alone.", name)


class CompletionChoice(PromptFacts, ReplyChoice):
    text: str
    reasoning: Omitted[str] = None
    logprobs: LegacyLogprobs | None


class Completion(Envelope):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class _CompletionTranslation(ChoicesTranslation[CompletionChoice]):
    ID_PREFIX = "cmpl-"

    def __init__(self, body: CompletionRequest) -> None:
        super().__init__(body)
        self._echo = body.echo
        self._text_lengths: dict[int, int] = {}

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        super().accept(prompt_index, generation)
        # Every choice repeats its prompt's scores.
        num_tokens = generation.accepted.prompt_tokens * self.options.n
        self.hold_scores(num_tokens, self.options.prompt_logprobs)
        self.hold_scores(num_tokens, self.options.logprobs if self._echo else None)

    def choice(self, index: int, delta: Delta, is_first: bool) -> CompletionChoice:
        prompt_index = index // self.options.n
        echoes = self._echo and (is_first or not self.options.return_incremental)
        return CompletionChoice(
            text=self._prompt_text(prompt_index) + delta.text if echoes else delta.text,
            reasoning=delta.reasoning or None,
            logprobs=self._logprobs(index, delta.logprobs or [], self._echo and is_first),
            **self.choice_fields(index, delta),
            **self.prompt_facts(prompt_index, self.options.prompt_logprobs) if is_first else {},
        )

    def envelope(self, choices: list[CompletionChoice], **fields: Any) -> Completion:
        return Completion(choices=choices, **fields)

    def _prompt_text(self, prompt_index: int) -> str:
        return self.accepted[prompt_index].prompt_text or ""

    def _logprobs(
        self, index: int, tokens: list[ScoredToken], with_prompt: bool
    ) -> LegacyLogprobs | None:
        if self.options.logprobs is None:
            return None
        echoed, echo_offsets = [], []
        if with_prompt:
            echoed = self.prompt_scores[index // self.options.n]
            length = self._text_lengths[index] = len(self._prompt_text(index // self.options.n))
            *starts, end = text_offsets(echoed, 0)
            # A BOS or a leading space that the tokenizer added is in the tokens, not in the text.
            echo_offsets = [max(0, start - (end - length)) for start in starts]
        *offsets, self._text_lengths[index] = text_offsets(tokens, self._text_lengths.get(index, 0))
        return legacy_logprobs(
            echoed + tokens, echo_offsets + offsets, self.options.logprobs, self.tokens_as_ids
        )


@documented(body=CompletionRequest, reply=Completion, streams=True)
async def create_completion(request: web.Request) -> web.StreamResponse:
    """Continues one prompt, or several."""
    body = await read_body(request, CompletionRequest)
    return await relay(request, body, body.calls(), _CompletionTranslation(body))


routes = [web.post("/v1/completions", create_completion)]
