"""Multi-token prediction: the layer after the last, in checkpoints of Qwen, GLM and DeepSeek."""

import re
from collections.abc import Callable, Mapping

from despina.kernels.schema import unwrapped_name
from despina.models.graph import Module
from despina.models.heads.head import Beside, CommonAndRare, DraftHead, TokenEmbedding
from despina.models.layers.containers import Linear, Sequential
from despina.models.readers.tensors import Tensor
from despina.models.readers.weights import HEAD, Naming

#: Qwen's and llama.cpp's names, each with DeepSeek's.
_NAMES = {
    "fc.weight": "eh_proj.weight",
    "pre_fc_norm_embedding.weight": "enorm.weight",
    "pre_fc_norm_hidden.weight": "hnorm.weight",
    "norm.weight": "shared_head.norm.weight",
    "shared_head_norm.weight": "shared_head.norm.weight",
}
#: Copies of the model's own tables, and further layers. One layer drafts at every depth.
_UNUSED = ("embed_tokens.", "shared_head.head.", "shared_head_head.", "layers.")


def mtp_head(
    layer: Module, norm: Callable[[str], Module], width: int, vocab_size: int
) -> DraftHead:
    both = Beside(Sequential(TokenEmbedding(), norm("enorm")), norm("hnorm"))
    body = Sequential(both, Linear("eh_proj", width), layer, norm("shared_head.norm"))
    return DraftHead(width, width, vocab_size, body, CommonAndRare(vocab_size))


def mtp_tensors(stored: Mapping[str, Tensor], naming: Naming, num_layers: int) -> dict[str, Tensor]:
    """The head's, with the model's output matrix. Empty if the checkpoint has no head."""
    scope = re.compile(rf"(model\.)?(mtp\.(layers\.0\.)?|layers\.{num_layers}\.)(nextn\.)?")
    tensors = {}
    for stored_name, tensor in stored.items():
        name = naming.current(unwrapped_name(stored_name))
        if (found := scope.match(name)) and not (own := name[found.end() :]).startswith(_UNUSED):
            tensors[_NAMES.get(own, own)] = naming.turned(name, tensor)
    if "eh_proj.weight" not in tensors:
        return {}
    target = naming.text_model(stored)
    output = target.get(f"{HEAD}.weight") or target[f"{naming.prefix}embed_tokens.weight"]
    return tensors | {f"{HEAD}.weight": output}
