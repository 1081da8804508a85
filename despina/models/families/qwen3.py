"""Qwen3: Llama with a norm of each query head and key head."""

from dataclasses import replace

from pydantic import PositiveInt

from despina.models.families.qwen2 import Qwen
from despina.models.family import WithAttentionBias
from despina.models.layers.attention import Attention
from despina.models.readers.gguf.form import GgufForm, Json, Layer
from despina.models.readers.tensors import reshaped


def _keep_one_label(keys: Json) -> None:
    if keys.get("classifier.output_labels") == ["yes", "no"]:
        keys["classifier.output_labels"] = ["yes"]


def _take_no_from_yes(layer: Layer) -> None:
    """A reranker's GGUF file has the output head's rows for those two words."""
    if (rows := layer.get("cls.output.weight")) and layer.config.get("id2label") == {0: "yes"}:
        shape = (1, rows.shape[1])
        layer["cls.output.weight"] = reshaped(rows, shape, lambda both: both[0] - both[1])


class Qwen3(Qwen, WithAttentionBias):
    model_type = "qwen3"
    gguf = GgufForm(("qwen3",), mend=_keep_one_label, undo=(_take_no_from_yes,))

    head_dim: PositiveInt | None = 128

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), head_norms=norms)
