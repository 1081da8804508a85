"""One file for each family whose tokens see the whole text. These models do not generate."""

from despina.models.encoders.bert import Bert
from despina.models.encoders.distilbert import DistilBert
from despina.models.encoders.embedding_gemma import EmbeddingGemma
from despina.models.encoders.gte import Gte, NewGte
from despina.models.encoders.modernbert import ModernBert
from despina.models.encoders.mpnet import MpNet
from despina.models.encoders.nomic_bert import NomicBert
from despina.models.encoders.roberta import Roberta, XlmRoberta

#: By `model_type`.
ENCODERS = {
    family.model_type: family
    for family in (Bert, DistilBert, Roberta, XlmRoberta, MpNet, ModernBert, NomicBert, Gte, NewGte)
}
#: What a generating family's `model_type` means together with `use_bidirectional_attention`.
BIDIRECTIONAL = {EmbeddingGemma.model_type: EmbeddingGemma}
