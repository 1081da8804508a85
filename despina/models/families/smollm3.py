"""SmolLM3: Llama in which every fourth layer has no position embedding."""

from pydantic import Field, PositiveInt

from despina.models.config import InvalidConfig, Positive
from despina.models.families.llama import Llama
from despina.models.family import FULL, SLIDING, AttentionType, WithLayerTypes, WithWindow
from despina.models.layers.rope import Rope


class SmolLm3(Llama, WithWindow, WithLayerTypes):
    model_type = "smollm3"
    gguf = Llama.gguf.like("smollm3", keys={"no_rope_layers": "attention.rope_pattern"})

    num_key_value_heads: PositiveInt | None = 4
    tie_word_embeddings: bool = True
    max_position_embeddings: int = Field(32768, ge=2)
    rope_theta: Positive = 2_000_000
    #: Despite the name, true for the layers that do rotate.
    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    layer_types: list[AttentionType] | None = None

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self._rotates(index) else None

    def default_layer_type(self, index: int) -> str:
        is_windowed = self.use_sliding_window and self.sliding_window and not self._rotates(index)
        return SLIDING if is_windowed else FULL

    def _rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise InvalidConfig("no_rope_layers must have an entry for each layer")
        return self.no_rope_layers[index]
