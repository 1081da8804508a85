import pytest

from despina.errors import SetupError
from despina.models.architecture import read_architecture

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4}
GEMMA = LLAMA | {"model_type": "gemma3_text"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LLAMA | {"model_type": "mixtral"}, "'mixtral'"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "does not generate"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (LLAMA | {"hidden_act": "relu2"}, "hidden_act"),
        (LLAMA | {"sliding_window": 128}, "sliding_window"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "mrope"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1}}, "mscale"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor"),
        (LLAMA | {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        (LLAMA | {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (LLAMA | {"layer_types": ["full_attention"]}, "layer_types"),
        (LLAMA | {"head_dim": 15}, "head_dim"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"hidden_size": None}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"hidden_activation": "relu"}, "hidden_activation"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2 | {"n_embd": "wide"}, "n_embd"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, name):
    with pytest.raises(SetupError, match=name):
        read_architecture(config, "the model")


def test_options_that_change_nothing_are_accepted():
    harmless = {"sliding_window": None, "pretraining_tp": 2, "attention_dropout": 0.1, "notes": []}
    assert read_architecture(LLAMA | harmless, "a") == read_architecture(LLAMA, "b")


def test_longrope_is_served_up_to_its_original_length_with_a_warning(caplog):
    config = LLAMA | {
        "model_type": "phi3",
        "max_position_embeddings": 131072,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8},
    }
    assert read_architecture(config, "the model").context_length == 4096
    assert "context of 4096 tokens" in caplog.text
