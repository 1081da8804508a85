"""Tiny checkpoints of models that do not generate, and what Transformers made of each.

A new case is one entry in `CASES`. Then run scripts/references/record_encoders.py.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.support.families import CASES as DECODERS
from tests.support.tiny import random_weights, write_checkpoint
from tests.support.tiny_tokenizer import CHATML, SPECIAL_TOKENS, byte_level_tokenizer

RECORDING = Path(__file__).parents[1] / "data/reference/encoders.json"

#: The last is past ModernBERT's window, and MPNet's longest distance.
TEXTS = ["red", "A kite, and a gull.", "The ferry leaves at dawn; the harbour is quiet. " * 5]
QUERY = "Which boat?"
#: An embedding is recorded at every so many places.
STRIDE = 8

RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge.<|im_end|>\n<|im_start|>user\n"
    "Q: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "D: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Case(NamedTuple):
    #: The class of Transformers that is saved.
    architecture: str
    config: dict
    #: Further JSON files, by name.
    files: dict | None = None
    #: How sentence-transformers reads it: as a SentenceTransformer, or as a CrossEncoder. If
    #: neither, Transformers classifies with it.
    reader: str | None = None
    template: str | None = None


def modules(*steps):
    return [
        {
            "name": str(index),
            "path": f"{index}_{step}" if index else "",
            "type": f"sentence_transformers.{_HOMES.get(step, 'models')}.{step}",
        }
        for index, step in enumerate(steps)
    ]


def _pooled(mode, *steps, **files):
    pooling = {"word_embedding_dimension": 64, "pooling_mode": mode}
    steps = modules("Transformer", "Pooling", *steps)
    return {"modules.json": steps, "1_Pooling/config.json": pooling, **files}


def _dense(inputs, outputs, function, bias=True):
    sizes = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return sizes | {"activation_function": f"torch.nn.{function}"}


def _labels(*names):
    return {"id2label": dict(enumerate(names))}


def _decoder(name):
    return DECODERS[name].config() | {"max_position_embeddings": 512}


_HOMES = {"LogitScore": "cross_encoder.modules"}
_TOKENIZER = byte_level_tokenizer()
_VOCABULARY = {"vocab_size": len(_TOKENIZER["model"]["vocab"]), "max_position_embeddings": 300}
_SHAPE = _VOCABULARY | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_BERT = _SHAPE | {"model_type": "bert", "layer_norm_eps": 1e-2}
_DISTILBERT = _VOCABULARY | {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2}
_ROBERTA = _SHAPE | {"model_type": "roberta", "type_vocab_size": 1, "pad_token_id": 0}
_MPNET = _SHAPE | {"model_type": "mpnet"}
_MODERN = _SHAPE | {"model_type": "modernbert", "local_attention": 20, "local_rope_theta": 100.0}
_MODERN |= {"global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
_MODERN |= {"is_causal": False}  # As Ettin's encoders say.
_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
_DENSE = {
    "2_Dense/config.json": _dense(64, 48, "Tanh"),
    "3_Dense/config.json": _dense(48, 24, "Identity", bias=False),
}
_NOMIC = _SHAPE | {"model_type": "nomic_bert", "layer_norm_eps": 1e-2}
_NOMIC |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
#: The same model, as Nomic's own code reads it.
NOMICS_KEYS = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 8192}
NOMICS_KEYS |= {"layer_norm_epsilon": 1e-2, "activation_function": "swiglu", "rotary_emb_base": 500}
NOMICS_KEYS |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMICS_KEYS |= dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False)
NOMICS_KEYS |= dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False)
#: With heads of 16, this is what Alibaba's code makes of a theta of 50 and an NTK factor of 8.
_NTK = {"rope_type": "linear", "rope_theta": 400.0, "factor": 8 ** (2 / 16)}
_GTE = _SHAPE | {"model_type": "gte", "pad_token_id": 0, "type_vocab_size": 1}
_GEMMA = _SHAPE | {"model_type": "gemma3_text", "use_bidirectional_attention": True, "head_dim": 32}
_GEMMA |= {"num_key_value_heads": 2, "sliding_window": 20, "query_pre_attn_scalar": 32}
_GEMMA |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_LINEAR = {
    "2_Dense/config.json": _dense(64, 96, "Identity", bias=False),
    "3_Dense/config.json": _dense(96, 64, "Identity", bias=False),
}
_FORWARD = {"method": "forward", "method_output_name": "logits"}
_LOGIT_SCORE = {
    "modules.json": modules("Transformer", "LogitScore"),
    "1_LogitScore/config.json": {"true_token_id": 3 + ord("y"), "false_token_id": 3 + ord("n")},
    "config_sentence_transformers.json": {"model_type": "CrossEncoder"},
    "sentence_bert_config.json": {
        "transformer_task": "text-generation",
        "modality_config": {"text": _FORWARD, "message": _FORWARD | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    },
}
_HIDDEN = {"method": "forward", "method_output_name": "last_hidden_state"}
#: What sentence-transformers saves for any model that has a chat template.
_MESSAGES = {
    "config_sentence_transformers.json": {"prompts": {"a": "Embed."}, "default_prompt_name": "a"},
    "sentence_bert_config.json": {
        "modality_config": {"text": _HIDDEN, "message": _HIDDEN | {"format": "flat"}},
        "module_output_name": "token_embeddings",
    },
}
_VECTORS, _PAIRS = "SentenceTransformer", "CrossEncoder"

CASES = {
    "bert": Case("BertForPreTraining", _BERT, _pooled("mean", "Normalize"), _VECTORS),
    "bert-dense": Case("BertModel", _BERT, _pooled("cls", "Dense", "Dense", **_DENSE), _VECTORS),
    "bert-reranker": Case("BertForSequenceClassification", _BERT | _labels("a"), None, _PAIRS),
    "distilbert-classifier": Case(
        "DistilBertForSequenceClassification",
        _DISTILBERT | {"model_type": "distilbert"} | _labels("sad", "calm", "glad"),
    ),
    "roberta": Case("RobertaForMaskedLM", _ROBERTA, _pooled("mean"), _VECTORS),
    "xlm-roberta-tags": Case(
        "XLMRobertaForSequenceClassification",
        _ROBERTA
        | {"model_type": "xlm-roberta", "problem_type": "multi_label_classification"}
        | _labels("boats", "birds"),
    ),
    "mpnet": Case("MPNetForMaskedLM", _MPNET, _pooled("mean"), _VECTORS),
    "mpnet-classifier": Case("MPNetForSequenceClassification", _MPNET),
    "modernbert": Case("ModernBertForMaskedLM", _MODERN, _pooled("mean"), _VECTORS),
    "modernbert-reranker": Case(
        "ModernBertForSequenceClassification",
        _MODERN | _BIASES | {"classifier_pooling": "mean"} | _labels("a"),
        None,
        _PAIRS,
    ),
    "xlm-roberta-reranker": Case(
        "XLMRobertaForSequenceClassification",
        _ROBERTA | {"model_type": "xlm-roberta"} | _labels("a"),
        None,
        _PAIRS,
    ),
    "nomic_bert": Case("NomicBertModel", _NOMIC, _pooled("mean", "Normalize"), _VECTORS),
    "gte": Case(
        "GteModel",
        _GTE | {"type_vocab_size": 0, "rope_parameters": _NTK},
        _pooled("cls", "Normalize"),
        _VECTORS,
    ),
    "gte-reranker": Case("GteForSequenceClassification", _GTE | _labels("a"), None, _PAIRS),
    "embeddinggemma": Case(
        "Gemma3TextModel",
        _GEMMA,
        _pooled("mean", "Dense", "Dense", "Normalize", **_LINEAR),
        _VECTORS,
    ),
    "embeddinggemma-scaled": Case(
        "Gemma3TextModel",
        _GEMMA | {"query_pre_attn_scalar": 8, "sliding_window_pattern": 2},
        _pooled("mean"),
        _VECTORS,
    ),
    "qwen3": Case("Qwen3Model", _decoder("qwen3"), _pooled("lasttoken", "Normalize"), _VECTORS),
    "qwen3-messages": Case(
        "Qwen3Model", _decoder("qwen3"), _pooled("lasttoken", **_MESSAGES), _VECTORS, CHATML
    ),
    "qwen3-classifier": Case("Qwen3ForSequenceClassification", _decoder("qwen3")),
    "qwen3-reranker": Case(
        "Qwen3ForCausalLM",
        _decoder("qwen3") | {"tie_word_embeddings": True},
        _LOGIT_SCORE,
        _PAIRS,
        RERANKER_TEMPLATE,
    ),
    "windows": Case("MistralModel", _decoder("ministral"), _pooled("mean"), _VECTORS),
    "recurrent": Case("Lfm2Model", _decoder("lfm2"), _pooled("mean"), _VECTORS),
}


def recording(name):
    return json.loads(RECORDING.read_text())["cases"][name]


def write_case(folder, name, shapes=None):
    case = CASES[name]
    shapes = recording(name)["shapes"] if shapes is None else shapes
    config = case.config | {"architectures": [case.architecture]}
    write_checkpoint(folder, config, random_tensors(shapes), _tokenizer(), None)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": SPECIAL_TOKENS[0]}
    files = {"tokenizer_config.json": tokenizer | {"chat_template": case.template}}
    for file, content in (files | (case.files or {})).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
        if "Dense" in file:
            shape = content["out_features"], content["in_features"]
            biases = {"linear.bias": shape[:1]} if content["bias"] else {}
            weights = random_tensors({"linear.weight": shape, **biases})
            save_file(weights, (folder / file).with_name("model.safetensors"))
    return folder


def random_tensors(shapes):
    """Small tables would leave positions and distances with too little say."""
    return {
        name: np.float32(random_weights(name, shape, "", 0) * (8 if _is_table(name) else 1))
        for name, shape in shapes.items()
    }


def _is_table(name):
    return name.endswith(("_embeddings.weight", "relative_attention_bias.weight"))


def _tokenizer():
    """It frames texts as BERT's does, with a token of the chat format for [CLS] and for [SEP]."""
    last = _TOKENIZER["added_tokens"][2]
    frame = {"cls": [last["content"], last["id"]], "sep": [last["content"], last["id"]]}
    return _TOKENIZER | {"post_processor": {"type": "BertProcessing", **frame}}
