"""RoBERTa and XLM-R: BERT, with positions that start after the padding token's id."""

from pydantic import NonNegativeInt

from despina.models.encoders.bert import Bert
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Sequential
from despina.models.layers.mlp import Activate
from despina.models.readers.weights import Naming


class Roberta(Bert):
    model_type = "roberta"
    naming = Naming("roberta.")
    classifier_name = "classifier.out_proj"

    pad_token_id: NonNegativeInt = 1

    def first_position(self) -> int:
        return self.pad_token_id + 1

    def before_classifier(self) -> Module:
        return Sequential(Linear("classifier.dense", self.hidden_size, bias=True), Activate("tanh"))


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
