"""One file for each family whose tokens see the whole text. These models do not generate."""

from despina.models.encoders.bert import Bert
from despina.models.encoders.distilbert import DistilBert
from despina.models.encoders.modernbert import ModernBert
from despina.models.encoders.mpnet import MpNet
from despina.models.encoders.roberta import Roberta, XlmRoberta

#: By `model_type`.
ENCODERS = {
    family.model_type: family
    for family in (Bert, DistilBert, Roberta, XlmRoberta, MpNet, ModernBert)
}
