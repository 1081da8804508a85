"""An embedding model, reranker or classifier as it is stored, and its options.

Every later release must keep reading it.

<name>/1/despina.json              a `ManifestHeader` whose kind is embedder
<name>_encoder/1/model.onnx        a packed graph, or an imported one, with its external data
<name>_encoder/1/head/model.onnx   if there is one, what each pooled vector goes through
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
from despina.formats.tasks import Task

FORMAT_FILE = "encoder.json"
HEAD_FOLDER, HEAD_INPUT, HEAD_OUTPUT = "head", "pooled", "result"

Pooling = Literal["CLS", "MAX", "MEAN", "MEAN_SQRT_LEN", "WEIGHTED_MEAN", "LAST"]
FinalActivation = Literal["unit_length", "sigmoid", "softmax"]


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


class PairFormat(BaseModel):
    """How a query and a document become one row: `opening query middle document closing`."""

    opening: list[int]
    middle: list[int] = []
    closing: list[int]
    second_type: int = Field(0, description="The token type of all that follows the middle.")
    prompt: tuple[str, str] | None = Field(
        None, description="Text for before the query and after it. All four are then one text."
    )


class EncoderFormat(BaseModel):
    """How a text becomes one vector. A classifier's vector has a logit for each label."""

    quantization: str
    context_length: int = Field(description="The most tokens of one input, special ones included.")
    prefix: str = Field("", description="Put before every text.")
    lowercases: bool = False
    model_type: str = Field("", description="From config.json. It decides how to tokenize.")
    pair: PairFormat | None = Field(None, description="None for a model that takes no pairs.")
    turn: PairFormat | None = Field(
        None, description="The chat template around a lone text, as around a query. None: no such."
    )

    is_packed: bool = Field(False, description="If so, the next three do not apply.")
    can_batch: bool = Field(True, description="A row's result ignores padding and the other rows.")
    inputs: dict[str, str] = Field({}, description="The graph's, with NumPy's name for each type.")
    output: str = Field("", description="The graph's output that is read.")
    width: int = Field(description="The size of that output's last axis.")

    pooling: list[Pooling] = Field(description="Joined end to end. Empty: the graph has pooled.")
    head_width: int | None = Field(None, description="Of the head's result. None: no head.")
    labels: list[str] = Field([], description="Empty for an embedding model.")
    dimensions: int | None = Field(None, description="The length that vectors are then cut to.")
    activation: FinalActivation = "unit_length"
    normalize: bool = Field(description="Whether the activation is applied.")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FORMAT_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise SetupError(f"{path} is missing or damaged. Convert the model again.") from error

    def write(self, folder: Path) -> None:
        text = self.model_dump_json(indent=2, exclude_unset=True)
        (folder / FORMAT_FILE).write_text(text + "\n", "utf-8")

    @property
    def task(self) -> Task:
        return {0: Task.EMBED, 1: Task.SCORE}.get(len(self.labels), Task.CLASSIFY)

    @property
    def pooled_width(self) -> int:
        return self.width * max(1, len(self.pooling))

    @property
    def vector_length(self) -> int:
        whole = self.head_width or self.pooled_width
        return min(whole, self.dimensions or whole)

    def overridden(self, pooler: PoolerConfig) -> Self:
        changes: dict[str, object] = pooler.model_dump(exclude={"pooling_type"}, exclude_none=True)
        if pooler.pooling_type:
            if not self.pooling or (self.head_width and len(self.pooling) > 1):
                raise SetupError(
                    "This model's graph does its own pooling. Leave pooling_type out of "
                    "--pooler-config."
                )
            changes["pooling"] = [pooler.pooling_type]
        if pooler.dimensions and self.labels:
            raise SetupError(f"This is {self.task.noun}. Leave dimensions out of --pooler-config.")
        form = self.model_copy(update=changes)
        if form.vector_length < (pooler.dimensions or 0):
            raise SetupError(
                f"--pooler-config asks for {pooler.dimensions} dimensions, but this model's "
                f"vectors have {form.vector_length}. Lower it."
            )
        return form
