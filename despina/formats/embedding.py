"""An embedding model as it is stored, which every later release must keep reading, and its options.

<name>/1/despina.json              a `Header` whose kind is embedder
<name>_encoder/1/model.onnx        the graph as it came, with its external data
<name>_encoder/1/encoder.json      its `EncoderFormat`
<name>_encoder/1/tokenizer.json    with tokenizer_config.json
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from despina.aliases import merge_aliases
from despina.errors import SetupError

FORMAT_FILE = "encoder.json"

Pooling = Literal["CLS", "MAX", "MEAN", "MEAN_SQRT_LEN", "WEIGHTED_MEAN", "LAST"]


class PoolerConfig(BaseModel):
    """Overrides what the model's files say. Each key has both of the names that vLLM gave it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pooling_type: Annotated[Pooling, BeforeValidator(lambda name: str(name).upper())] | None = (
        Field(None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type"))
    )
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "use_activation")
    )
    dimensions: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _merge_aliases(cls, fields: Any) -> Any:
        return merge_aliases(cls, fields) if isinstance(fields, dict) else fields


class EncoderFormat(BaseModel):
    """How a text becomes one vector."""

    quantization: str
    context_length: int = Field(description="The most tokens of one input, special ones included.")
    prefix: str = Field("", description="Put before every text.")
    lowercases: bool = False
    can_batch: bool = Field(description="A row's result ignores padding and the other rows.")
    inputs: dict[str, str] = Field(description="The graph's, with NumPy's names for their types.")
    output: str = Field(description="The graph's output that is read.")
    width: int = Field(description="The size of its last axis.")
    pooling: list[Pooling] = Field(description="Joined end to end. Empty: the graph has pooled.")
    dimensions: int | None = Field(None, description="The length that vectors are then cut to.")
    normalize: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FORMAT_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise SetupError(f"{path} is missing or damaged. Convert the model again.") from error

    @property
    def vector_length(self) -> int:
        whole = self.width * max(1, len(self.pooling))
        return min(whole, self.dimensions or whole)

    def overridden(self, pooler: PoolerConfig) -> Self:
        changes: dict[str, object] = pooler.model_dump(exclude={"pooling_type"}, exclude_none=True)
        if pooler.pooling_type:
            if not self.pooling:
                raise SetupError(
                    "This model's graph does its own pooling. Leave pooling_type out of "
                    "--pooler-config."
                )
            changes["pooling"] = [pooler.pooling_type]
        form = self.model_copy(update=changes)
        if form.vector_length < (pooler.dimensions or 0):
            raise SetupError(
                f"--pooler-config asks for {pooler.dimensions} dimensions, but this model's "
                f"vectors have {form.vector_length}. Lower it."
            )
        return form
