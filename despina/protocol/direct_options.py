"""The options of a caller who has no gateway to translate for it: over Triton, or in Python."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel

from despina.errors import invalid, refusing_invalid
from despina.protocol.dialects import in_our_terms, names_of_option
from despina.protocol.options import GenerationOptions, JsonText
from despina.protocol.response_format import ResponseFormat


class _OpenAiFields(BaseModel):
    """Those of a chat completion that are not options already."""

    response_format: Annotated[ResponseFormat, JsonText] | None = None
    max_completion_tokens: int | None = None
    top_logprobs: int | None = None
    best_of: int | None = None


def read_options(given: Mapping[str, Any]) -> GenerationOptions:
    with refusing_invalid():
        extra = _OpenAiFields.model_validate(given)
        fields = in_our_terms(
            {k: v for k, v in given.items() if k not in _OpenAiFields.model_fields}
        )
        if extra.response_format:
            extra.response_format.translate(fields)
        if extra.max_completion_tokens is not None:
            fields |= dict.fromkeys(names_of_option("max_tokens"), extra.max_completion_tokens)
        if extra.top_logprobs is not None:
            if fields.get("logprobs") is not True:
                raise invalid("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
            fields["logprobs"] = extra.top_logprobs
        options = GenerationOptions.model_validate(fields)
    if extra.best_of not in (None, options.n):
        raise invalid("best_of must equal n. For a ranked search, use num_beams.", "best_of")
    return options
