"""Turns a caller's request into one for the engine. It is slow, so worker threads do it."""

import logging
import secrets
from typing import TYPE_CHECKING

from despina.engine.request import Request, RequestStats
from despina.errors import ErrorCode, RequestError, check_token_ids, context_length_error, invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_TOKEN_LIST
from despina.protocol.options import GenerationOptions
from despina.serving import features
from despina.serving.checks import beam_width, check_options, check_room, first_routed
from despina.serving.defaults import with_defaults
from despina.serving.documents import readings
from despina.serving.model import Model
from despina.serving.output_processor import OutputProcessor
from despina.serving.request_state import RequestState
from despina.text import PreparedPrompt

if TYPE_CHECKING:
    from despina.media.prompt import MediaPrompt

logger = logging.getLogger(__name__)

#: OpenAI's completions and vLLM both stop a raw prompt here unless they are told otherwise.
_DEFAULT_COMPLETION_TOKENS = 16
#: Images of pages that also come as text may bring a prompt to this share of the context.
_PAGES_SHARE = 0.75


def process_input(
    state: RequestState, model: Model, spare_seed: int
) -> tuple[OutputProcessor, "MediaPrompt | None"]:
    """Makes every check. The media, if there are any, are not encoded yet."""
    check_options(state.asked.options, model)
    options = with_defaults(state.asked.options, model.sampling_defaults, spare_seed)
    if not options.cache_prompt:
        options.cache_salt = secrets.token_hex(16)
    asked = state.asked.model_copy(update={"options": options})

    try:
        asked, prompt, media = _prepare_fullest(asked, model, model.description.max_model_len)
        state.asked = asked
        prompt_ids = _fit_prompt(prompt.token_ids, asked, model)
    except RequestError as error:
        if error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            cure = model.overflow_cure
            if model.media and any(each.kind in ("image", "document") for each in asked.all_images):
                cure += ' Images, and the pages of a scan, are shorter with "detail": "low".'
            raise RequestError(error.code, f"{error.message} {cure}") from None
        raise
    max_tokens = _max_tokens(asked, model, len(prompt_ids))
    check_room(options, model, len(prompt_ids), max_tokens)

    request = Request(
        state.key,
        prompt_ids,
        max_tokens,
        features.build_search(options, model, prompt, prompt_ids),
        stop_token_ids=features.stop_token_ids(options, model, prompt),
        drafters=features.build_drafters(options, model, prompt_ids),
        prompt_alternatives=_prompt_alternatives(options),
        wants_hidden_states=options.return_hidden_states,
        first_routed=first_routed(options, model),
        wants_progress=options.return_progress,
        prompt_embeds=media.embeds if media else [],
        rope_positions=media.rope_positions if media else None,
        adapter=options.lora_name,
        cache_salt=options.cache_salt,
        session_id=asked.session_id,
        priority=priority_of(options, model),
        allows_remote_prefill=options.can_use_pd_separation,
        stats=RequestStats(timeline=[] if options.gen_timeline else None),
    )
    output = OutputProcessor(state.id, state.asked, state.received_at, request, prompt, model)
    return output, media


def tokenize(request: GenerationRequest, model: Model) -> list[int]:
    """The whole prompt's tokens, whether or not they would fit the context."""
    check_options(request.options, model)
    if request.options.truncate_prompt_tokens is not None:
        raise invalid("Tokenizing never truncates. Leave this out.", "truncate_prompt_tokens")
    token_ids = _prepare_fullest(request, model, MAX_TOKEN_LIST)[1].token_ids
    if len(token_ids) > MAX_TOKEN_LIST:
        message = f"The text has more than {MAX_TOKEN_LIST:,} tokens. Send it in parts."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message)
    return token_ids


def _prepare_fullest(
    request: GenerationRequest, model: Model, max_prompt_tokens: int
) -> tuple[GenerationRequest, PreparedPrompt, "MediaPrompt | None"]:
    """With as many of its PDFs' pages in view as leave room for a reply."""
    *fuller, sparest = readings(request, model.description.max_images)
    room = int(model.description.max_model_len * _PAGES_SHARE)
    for reading in fuller:
        try:
            prompt, media = _prepare_prompt(reading, model, room)
        except RequestError as error:
            if error.code is not ErrorCode.CONTEXT_LENGTH_EXCEEDED:
                raise
        else:
            if len(prompt.token_ids) <= room:
                return reading, prompt, media
        if reading is fuller[0]:
            logger.warning("A PDF's pages do not all fit as images, so some come only as text.")
    return sparest, *_prepare_prompt(sparest, model, max_prompt_tokens)


def _prepare_prompt(
    request: GenerationRequest, model: Model, max_prompt_tokens: int
) -> tuple[PreparedPrompt, "MediaPrompt | None"]:
    model.description.check_media(request.all_images)
    prompt = model.text.prepare(request, max_prompt_tokens, _system_prompt(request, model))
    prompt.token_ids = request.history + prompt.token_ids
    if not (request.all_images and model.media):
        return prompt, None
    media = model.media.place(request, prompt.token_ids, max_prompt_tokens)
    prompt.token_ids = media.token_ids
    return prompt, media


def _system_prompt(request: GenerationRequest, model: Model) -> str | None:
    if request.options.task_id is not None:
        return model.settings.task_prompts[request.options.task_id]
    roles = {message.role for message in request.messages or []}
    is_bare_chat = roles and roles.isdisjoint(("system", "developer")) and not request.options.tools
    return model.default_system_prompt if is_bare_chat else None


def _fit_prompt(token_ids: list[int], request: GenerationRequest, model: Model) -> list[int]:
    options, context = request.options, model.description.max_model_len
    field = "prompt" if request.messages is None else "messages"
    if (keep := options.truncate_prompt_tokens) is not None:
        if keep == -1:
            # Clients often ask for a reply as long as the context, meaning "no limit".
            wanted = 1 if options.max_tokens is None else options.max_tokens
            keep = context - min(wanted, model.description.max_output_tokens, context // 2)
        if keep < len(token_ids) and request.all_images:
            raise invalid(
                f"The prompt has {len(token_ids):,} tokens, and one with images is never cut. "
                "Leave out some messages, or lower max_pixels.",
                "truncate_prompt_tokens",
            )
        token_ids = token_ids[-keep:] if keep else []
    if not token_ids:
        raise invalid("The prompt has no tokens, and the model needs at least one.", field)
    if len(token_ids) + (options.max_tokens != 0) > context:
        raise context_length_error(len(token_ids), context)
    check_token_ids(token_ids, field, model.description.vocab_size)
    return token_ids


def _max_tokens(request: GenerationRequest, model: Model, prompt_len: int) -> int:
    options, description = request.options, model.description
    room = min(description.max_output_tokens, description.max_model_len - prompt_len)
    if options.min_tokens > room:
        raise invalid(
            f"min_tokens is {options.min_tokens:,}, but this reply has room for only {room:,}.",
            "min_tokens",
        )
    if options.max_tokens is not None:
        return min(max(options.max_tokens, options.min_tokens), room)
    if request.messages is None:
        return min(max(_DEFAULT_COMPLETION_TOKENS, options.min_tokens), room)
    # Beams must all fit at their full length, which a whole context for each seldom does.
    while room > 1 and not model.engine.kv_cache.fits(prompt_len + room, beam_width(options)):
        room //= 2
    return room


def _prompt_alternatives(options: GenerationOptions) -> int | None:
    return (options.prompt_logprobs or 0) if options.calculate_loss else options.prompt_logprobs


def priority_of(options: GenerationOptions, model: Model) -> int:
    if options.priority and model.settings.scheduling_policy != "priority":
        raise invalid(
            "priority needs a server that was started with --scheduling-policy priority.",
            "priority",
        )
    return options.priority
