"""A model's names in Triton, and their tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # The launcher does without NumPy.
    from numpy.typing import NDArray

Tensors = Mapping[str, "NDArray[Any]"]

MAX_NAME_LENGTH = 200

CALL = "despina_call"
EVENTS = "despina_events"
KV = "despina_kv"
ROWS = "despina_rows"
ANSWER = "despina_answer"


class TensorSpec(NamedTuple):
    name: str
    datatype: str
    dims: tuple[int, ...]
    #: Of an input.
    is_optional: bool = True

    @property
    def declaration(self) -> dict[str, object]:
        """As a model's config has it."""
        return {"name": self.name, "data_type": f"TYPE_{self.datatype}", "dims": list(self.dims)}

    @property
    def input_declaration(self) -> dict[str, object]:
        return self.declaration | {"optional": self.is_optional}


INPUTS = (
    TensorSpec("text_input", "STRING", (1,)),
    TensorSpec("input_ids", "INT32", (-1,)),
    TensorSpec("messages", "STRING", (1,)),
    TensorSpec("image", "STRING", (-1,)),
    TensorSpec("image_embeds", "FP32", (-1, -1, -1)),
    TensorSpec("image_grids", "INT32", (-1, 3)),
    TensorSpec("audio", "STRING", (1,)),
    TensorSpec("sampling_parameters", "STRING", (1,)),
    TensorSpec("max_tokens", "INT32", (1,)),
    TensorSpec("stream", "BOOL", (1,)),
    TensorSpec("exclude_input_in_output", "BOOL", (1,)),
    TensorSpec("return_finish_reason", "BOOL", (1,)),
    TensorSpec("return_cumulative_logprob", "BOOL", (1,)),
    TensorSpec("return_logprobs", "BOOL", (1,)),
    TensorSpec("return_num_input_tokens", "BOOL", (1,)),
    TensorSpec("return_num_output_tokens", "BOOL", (1,)),
    TensorSpec("cancel", "BOOL", (1,)),
    TensorSpec("embedding_request", "STRING", (1,)),
    TensorSpec(CALL, "STRING", (1,)),
)

OUTPUTS = (
    TensorSpec("text_output", "STRING", (-1,)),
    TensorSpec("finish_reason", "STRING", (-1,)),
    TensorSpec("cumulative_logprob", "FP32", (-1,)),
    TensorSpec("logprobs", "STRING", (-1,)),
    TensorSpec("num_input_tokens", "UINT32", (1,)),
    TensorSpec("num_output_tokens", "UINT32", (-1,)),
    TensorSpec("reasoning_output", "STRING", (-1,)),
    TensorSpec("tool_calls", "STRING", (-1,)),
    TensorSpec("routed_experts", "STRING", (-1,)),
    TensorSpec("prompt_token_ids", "INT32", (-1,)),
    TensorSpec("output_ids", "INT32", (-1,)),
    TensorSpec("softmax_probs", "FP32", (-1,)),
    TensorSpec("logits", "FP32", (-1, -1)),
    TensorSpec("hidden_states", "FP32", (-1, -1)),
    TensorSpec("all_probs", "FP32", (-1, -1)),
    TensorSpec("prompt_logprobs", "STRING", (1,)),
    TensorSpec("loss", "FP32", (-1,)),
    TensorSpec("choice_probs", "STRING", (1,)),
    TensorSpec("segments", "STRING", (1,)),
    TensorSpec("language", "STRING", (1,)),
    TensorSpec("statistics", "STRING", (1,)),
    TensorSpec("timeline", "STRING", (1,)),
    TensorSpec(EVENTS, "STRING", (1,)),
    TensorSpec(KV, "UINT8", (-1, -1)),
)


_OF_EMBEDDER = {
    *("embedding_request", "return_num_input_tokens", "return_num_output_tokens", CALL),
    *("text_output", "num_input_tokens", "num_output_tokens", EVENTS),
    "text_input",  # vLLM's backend demands one even here, so its callers send one.
}
EMBEDDER_INPUTS = tuple(spec for spec in INPUTS if spec.name in _OF_EMBEDDER)
EMBEDDER_OUTPUTS = tuple(spec for spec in OUTPUTS if spec.name in _OF_EMBEDDER)

#: The vision model takes either pictures, or tiles that are already cut to its size.
VISION_INPUTS = (
    TensorSpec("image", "STRING", (-1,)),
    TensorSpec("mm_processor_kwargs", "STRING", (1,)),
    TensorSpec("tiles", "UINT8", (-1, -1, -1, 3)),
)

VISION_OUTPUTS = (
    TensorSpec("image_embeds", "FP32", (-1, -1, -1)),
    TensorSpec("image_grids", "INT32", (-1, 3)),
)

#: A packed graph's logits model has the names of an Optimum export.
LOGITS_INPUTS = (
    TensorSpec("input_ids", "INT64", (-1, -1), is_optional=False),
    TensorSpec("attention_mask", "INT64", (-1, -1)),
    TensorSpec("position_ids", "INT64", (-1, -1)),
    TensorSpec("num_logits_to_keep", "INT64", (1,)),
)
LOGITS_OUTPUTS = (TensorSpec("logits", "FP32", (-1, -1, -1)),)


def declare(config: Any, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> None:
    """For `auto_complete_config`, so that a stored repository gains new tensors on upgrade."""
    stored = config.as_dict()
    declared = {tensor["name"] for kind in ("input", "output") for tensor in stored[kind]}
    for spec in inputs:
        if spec.name not in declared:
            config.add_input(spec.input_declaration)
    for spec in outputs:
        if spec.name not in declared:
            config.add_output(spec.declaration)


def triton_name(model_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", model_id)


def rank_name(model_id: str, rank: int) -> str:
    return f"{triton_name(model_id)}_rank{rank}" if rank else triton_name(model_id)


def stage_name(model_id: str, stage: int) -> str:
    return f"{triton_name(model_id)}_stage{stage}"


def is_usable_name(name: str) -> bool:
    """A Triton name is also a folder's, and must leave room for its companions' suffixes."""
    return 0 < len(name) <= MAX_NAME_LENGTH and not name.startswith(".")


def logits_name(model_id: str) -> str:
    return f"{triton_name(model_id)}_logits"


def encoder_name(model_id: str) -> str:
    return f"{triton_name(model_id)}_encoder"


def vision_name(model_id: str) -> str:
    return f"{triton_name(model_id)}_vision"
