"""Whether a model is a classifier, and what its logits mean. A reranker is one with one label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from despina.convert.embedding.modules import Recipe
from despina.errors import SetupError, quoted
from despina.formats.embedding import FinalActivation
from despina.formats.tasks import Task
from despina.models.config import Config, Unsupported, explained_config_errors
from despina.models.encoder import Encoder
from despina.models.graph import Module
from despina.models.layers.labels import LogOdds
from despina.sources.settings import SourceSettings
from despina.text.tokenizer import Tokenizer

_MAX_LABELS = 2**16
#: What a decoder is asked to answer with, where nothing else is said.
_USUAL_ANSWERS = ["no", "yes"]
#: Classes whose heads give an answer for each token.
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class _Keys(BaseModel):
    """Those of Transformers, then of sentence-transformers, then of vLLM."""

    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    num_labels: int = Field(2, ge=1, le=_MAX_LABELS)
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None

    sentence_transformers: dict[str, object] | None = None
    sbert_ce_default_activation_function: str | None = None

    classifier_from_token: Annotated[list[str], Field(min_length=1)] | None = None
    method: Literal["from_2_way_softmax", "no_post_processing"] = "from_2_way_softmax"
    is_original_qwen3_reranker: bool = False


#: The keys of config.json that are read here, and by no family.
LABEL_KEYS = frozenset(_Keys.model_fields)


@dataclass(frozen=True)
class Labels:
    names: list[str]
    #: For a decoder with no head of its own, the tokens whose logits stand for the labels.
    answers: Sequence[str | int] = ()
    #: Whether those are two, and their difference is the one label.
    takes_log_odds: bool = False
    is_activated: bool = True
    #: Whether the labels are not rivals, so that several may apply.
    are_independent: bool = False

    def head(self, encoder: Encoder, tokenizer: Tokenizer, origin: str) -> list[Module]:
        """The layers from a checkpoint's pooled vector to the logits."""
        if not self.answers:
            return [encoder.classifier(len(self.names))]
        token_ids = tuple(_id_of(answer, tokenizer, origin) for answer in self.answers)
        if not (encoder.decoder and all(0 <= each < encoder.vocab_size for each in token_ids)):
            raise SetupError(
                f"{origin} cannot be scored by the logits of the tokens {list(token_ids)}. "
                "That takes a model that writes text, and tokens of its own vocabulary."
            )
        logits = encoder.token_logits(token_ids)
        return [logits, LogOdds()] if self.takes_log_odds else [logits]

    def named(self, count: int) -> list[str]:
        """An ONNX graph may come with no config to say how many there are."""
        return self.names if len(self.names) == count else _numbered(count)

    def activation(self, count: int) -> FinalActivation:
        return "sigmoid" if self.are_independent or count == 1 else "softmax"


def is_classifier(config: Config) -> bool:
    has_head = "ForSequenceClassification" in str(config.get("architectures"))
    return has_head or bool(config.get("classifier_from_token"))


def read_labels(
    config: Config, settings: SourceSettings, recipe: Recipe, origin: str
) -> tuple[Task, Labels | None]:
    classes = str(config.get("architectures"))
    if (
        settings.convert == "auto"
        and not recipe.pooling
        and any(h in classes for h in _OTHER_HEADS)
    ):
        raise SetupError(
            f"{origin} is a {quoted(classes)}, whose head Despina does not implement. To serve it "
            "as an embedding model, add --convert embed."
        )
    has_head = not recipe.pooling and (is_classifier(config) or recipe.score_tokens)
    if not (has_head if settings.convert == "auto" else settings.convert == "classify"):
        if recipe.gives_token_vectors and settings.convert == "auto":
            raise SetupError(
                f"{origin} has no Pooling module, and so gives a vector for each token. To pool "
                "them into one, add --convert embed."
            )
        return Task.EMBED, None
    with explained_config_errors(origin):
        keys = _Keys.model_validate(config)
        function = _activation_function(keys, recipe)
    words = keys.classifier_from_token
    if not (words or recipe.score_tokens) and (
        "ForCausalLM" in classes or "LMHeadModel" in classes
    ):
        words = _USUAL_ANSWERS
    answers = words or recipe.score_tokens
    takes_log_odds = len(answers) == 2 and keys.method == "from_2_way_softmax"
    if answers:
        names = (words or _numbered(len(answers)))[takes_log_odds:]
    else:
        names = [name for _, name in sorted((keys.id2label or {}).items())]
    names = names or _numbered(keys.num_labels)
    return Task.SCORE if len(names) == 1 else Task.CLASSIFY, Labels(
        names,
        answers,
        takes_log_odds,
        is_activated=function != "Identity" and keys.problem_type != "regression",
        are_independent=function == "Sigmoid" or keys.problem_type == "multi_label_classification",
    )


def _activation_function(keys: _Keys, recipe: Recipe) -> str:
    """The PyTorch class that sentence-transformers puts the logits through, if a file says."""
    path = str(
        recipe.activation_function
        or (keys.sentence_transformers or {}).get("activation_fn")
        or keys.sbert_ce_default_activation_function
        or ""
    )
    if (name := path.rpartition(".")[2]) not in ("", "Identity", "Sigmoid"):
        raise Unsupported("activation_fn", path)
    return name


def _id_of(answer: str | int, tokenizer: Tokenizer, origin: str) -> int:
    for token_id in tokenizer.ids_of([answer]) if isinstance(answer, str) else [answer]:
        return token_id
    raise SetupError(
        f"{quoted(str(answer))} is not a token of {origin}. Name the tokens that it answers with: "
        """--hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
    )


def _numbered(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]
