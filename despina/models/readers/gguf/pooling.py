"""A GGUF embedding model's or reranker's last steps, as sentence-transformers would save them."""

import json
import re
from typing import Any

from gguf import PoolingType

from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import Json, Unreadable

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
#: The modules that follow pooling, each with its folder.
DENSE = {"dense_2": "2_Dense", "dense_3": "3_Dense"}
_ROLE = re.compile(r"\{(query|document)\}")


def read_label_keys(file: GgufFile) -> Json:
    """The config keys of a classifier. A reranker is one with one label."""
    if not (head := file.tensors.get("cls.output.weight")):
        if file.keys.get("pooling_type") == PoolingType.RANK:
            raise Unreadable("is a reranker, but lacks the head that gives its scores")
        return {}
    keys: Json = {"architectures": ["ForSequenceClassification"]}
    if labels := file.keys.get("classifier.output_labels"):
        return keys | {"id2label": dict(enumerate(labels))}
    return keys | {"num_labels": (1, *head.shape)[-2]}


def read_pair_template(file: GgufFile) -> Json:
    """For tokenizer_config.json. llama.cpp's has two places to fill, and is not Jinja."""
    if not (template := file.keys.get("tokenizer.chat_template.rerank")):
        return {}
    pieces = [json.dumps(piece, ensure_ascii=False) for piece in _ROLE.split(template)]
    pieces[1::2] = [
        f"(messages | selectattr('role', 'eq', {role}) | first).content" for role in pieces[1::2]
    ]
    return {"chat_template": "".join("{{ " + piece + " }}" for piece in pieces)}


def read_module_files(file: GgufFile) -> dict[str, Any]:
    """By their names. There are none unless the file names a way to pool."""
    if not (mode := _MODES.get(PoolingType(file.keys.get("pooling_type", 0)))):
        return {}
    configs: dict[str, Json] = {"1_Pooling": {"pooling_mode": mode}}
    for name, folder in DENSE.items():
        if matrix := file.tensors.get(f"{name}.weight"):
            configs[folder] = {
                "out_features": matrix.shape[0],
                "activation_function": "torch.nn.Identity",
            }
    # No key says whether vectors are normalised, and llama.cpp and Ollama always do so.
    modules = [
        {"path": folder, "type": f"sentence_transformers.models.{folder[2:]}"}
        for folder in ("0_Transformer", *configs, "9_Normalize")
    ]
    return {"modules.json": modules} | {f"{name}/config.json": x for name, x in configs.items()}
