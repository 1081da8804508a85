"""OLMo 3: OLMo 2 with a window in three layers of four."""

from typing import Any

from pydantic import PositiveInt

from despina.models.config import Positive
from despina.models.families.olmo2 import Olmo2
from despina.models.family import FULL, SLIDING, AttentionType, WithLayerTypes, WithWindow
from despina.models.readers.gguf.form import GgufForm, Json

_THETA = 500_000


def _mend_attention_factor(keys: Json) -> None:
    """Ollama, and llama.cpp at first, put the whole factor in the key of a further one."""
    if factor := keys.pop("rope.scaling.attn_factor", None):
        keys.setdefault("rope.scaling.yarn_attn_factor", factor)


class Olmo3(Olmo2, WithWindow, WithLayerTypes):
    model_type = "olmo3"
    gguf = GgufForm(
        ("olmo2",),
        defaults={"tokenizer.ggml.add_bos_token": False},
        mend=_mend_attention_factor,
        window_period=4,
        windows_rotate_apart=True,
    )

    rope_theta: Positive = _THETA
    sliding_window: PositiveInt | None = 4096
    layer_types: list[AttentionType] | None = None

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % 4 else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        return self.rope_keys_by_layer_type(index, {FULL: self.rope_theta, SLIDING: _THETA})
