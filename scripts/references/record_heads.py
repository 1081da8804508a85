"""Records the logits of the tiny draft heads, at each depth.

Run it from the checkout's root, in an environment of its own that has torch and transformers:

    python -m scripts.references.record_heads [CASE ...]

The heads of checkpoints are Transformers' `MtpLayer`, and the assistants its
`Gemma4AssistantForCausalLM`. It has no EAGLE-3, which is put together here from its Llama modules,
in the order of vLLM's `llama_eagle3.py`.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama

from scripts.references.record_family_logits import rounded
from tests.support import families
from tests.support.heads import COLUMNS, DEPTH, HEADS, LENGTHS, RECORDINGS, head_weights, write_head

TOKEN_IDS = torch.tensor([families.TOKEN_IDS])
#: From the rows before positions 1, 2 and so on, to the last one's logits and its own row.
Run = Callable[[Tensor], tuple[Tensor, Tensor]]
Shapes = dict[str, list[int]]
QWEN_NAMES = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}


def causal(length: int) -> Tensor:
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


def fill(module: nn.Module, stored_name: Callable[[str], str]) -> Shapes:
    """Gives it the seeded weights of the names that a checkpoint has. Experts are stored apart."""
    parts = {}
    for name, values in module.state_dict().items():
        stem, _, kind = stored_name(name).rpartition(".experts.")
        if not stem:
            parts[kind] = values
        for index, expert in enumerate(values if stem else ()):
            names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for part, rows in zip(names, expert.chunk(len(names)), strict=True):
                parts[f"{stem}.experts.{index}.{part}.weight"] = rows
    shapes = {name: list(each.shape) for name, each in parts.items()}
    for name, values in head_weights(shapes).items():
        parts[name].copy_(torch.from_numpy(values))
    return shapes


def with_own_kv(run: Run, rows: Tensor) -> list[Tensor]:
    logits = []
    for length in LENGTHS:
        before = rows[:, : length - 1]
        for _ in range(DEPTH):
            found, own = run(before)
            logits.append(found)
            before = torch.cat([before, own[:, -1:]], dim=1)
    return logits


def mtp(model: Any, _: Any, folder: Path) -> tuple[Shapes, list[Tensor]]:
    text = model.get_decoder()
    count, config = len(text.layers), text.config
    is_qwen = "qwen" in config.model_type
    index = config.layer_types.index("full_attention") if is_qwen else count - 1
    layer = MtpLayer(config, type(text.layers[-1]), type(text.norm), index).eval()
    after = f"model.layers.{count}"
    names = {"post_norm": f"{after}.shared_head.norm", "mtp_block": after}

    def stored_name(name: str) -> str:
        module, rest = name.split(".", 1)
        return f"{(QWEN_NAMES if is_qwen else names).get(module, f'{after}.{module}')}.{rest}"

    def run(before: Tensor) -> tuple[Tensor, Tensor]:
        length = before.shape[1]
        positions = torch.arange(length)[None]
        axes = positions.expand(3, 1, -1) if "qwen3_5" in config.model_type else positions
        embedded = text.embed_tokens(TOKEN_IDS[:, 1 : length + 1])
        own = layer(
            embedded, before, text.rotary_emb(before, axes), causal(length), positions, None
        )
        return model.lm_head(own[0, -1]), own

    shapes = fill(layer, stored_name)
    if not is_qwen:  # Copies of the model's own, which Transformers passes over.
        table = list(model.lm_head.weight.shape)
        shapes |= {f"{after}.{name}.weight": table for name in ("embed_tokens", "shared_head.head")}
    return shapes, with_own_kv(run, text(TOKEN_IDS, use_cache=False).last_hidden_state)


def eagle3(model: Any, keys: Any, folder: Path) -> tuple[Shapes, list[Tensor]]:
    config = transformers.LlamaConfig(**keys.get("transformer_layer_config", keys))
    config._attn_implementation = "eager"
    text, width, is_plain = model.get_decoder(), config.hidden_size, "hidden_size" in keys
    head, layer, count = nn.Module(), llama.LlamaDecoderLayer(config, 0), len(text.layers)
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
    layer.hidden_norm, head.norm = llama.LlamaRMSNorm(width), llama.LlamaRMSNorm(width)
    head.midlayer, head.fc = layer, nn.Linear(3 * text.config.hidden_size, width, bias=False)
    head.lm_head = nn.Linear(width, keys["draft_vocab_size"], bias=False)
    head.d2t = nn.Buffer(torch.zeros(keys["draft_vocab_size"], dtype=torch.long))
    head.t2d = nn.Buffer(torch.zeros(config.vocab_size, dtype=torch.bool))
    head.input_norm = nn.Identity() if is_plain else llama.LlamaRMSNorm(head.fc.in_features)
    if not is_plain:
        head.embed_tokens = nn.Embedding(config.vocab_size, width)
    shapes = fill(head, lambda name: name if is_plain else name.replace("midlayer", "layers.0"))

    def run(before: Tensor) -> tuple[Tensor, Tensor]:
        length = before.shape[1]
        embedded = (text if is_plain else head).embed_tokens(TOKEN_IDS[:, 1 : length + 1])
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(before)], dim=-1)
        angles = llama.LlamaRotaryEmbedding(config)(before, torch.arange(length)[None])
        own = layer.hidden_norm(before) if keys.get("norm_before_residual") else before
        own = own + layer.self_attn(both, angles, causal(length))[0]
        own = own + layer.mlp(layer.post_attention_layernorm(own))
        logits = torch.full((config.vocab_size,), -torch.inf)
        logits[head.t2d] = head.lm_head(head.norm(own[0, -1]))
        return logits, own

    states = text(TOKEN_IDS, output_hidden_states=True, use_cache=False).hidden_states
    layers = keys.get("eagle_aux_hidden_state_layer_ids", [2, count // 2, count - 3])
    rows = head.fc(head.input_norm(torch.cat([states[each] for each in layers], dim=-1)))
    return shapes, with_own_kv(run, rows)


def assistant(model: Any, keys: Any, folder: Path) -> tuple[Shapes, list[Tensor]]:
    config = transformers.AutoConfig.for_model(**keys)
    head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    head.save_pretrained(folder / "saved")
    saved = load_file(folder / "saved/model.safetensors")
    shapes = {name: list(each.shape) for name, each in saved.items()}
    weights = {name: torch.from_numpy(each) for name, each in head_weights(shapes).items()}
    head.load_state_dict(weights, strict=False)
    logits = []
    for length in LENGTHS:
        target = model.model(TOKEN_IDS[:, : length - 1], return_shared_kv_states=True)
        row, states = target.last_hidden_state[:, -1:], dict(target.shared_kv_states)
        kept = model.config.sliding_window - 1  # What its cache holds between two steps.
        states["sliding_attention"] = [each[:, :, -kept:] for each in states["sliding_attention"]]
        for depth in range(DEPTH):
            embedded = model.model.embed_tokens(TOKEN_IDS[:, length - 1 + depth, None])
            output = head(
                inputs_embeds=torch.cat([embedded, row], dim=-1),
                position_ids=torch.tensor([[length - 1]]),
                shared_kv_states=states,
            )
            row, found = output.last_hidden_state, output.logits[0, 0]
            is_masked = (found == found.min()) & config.use_ordered_embeddings
            logits.append(found.masked_fill(is_masked, -torch.inf))
    return shapes, logits


def record(name: str, folder: Path) -> dict[str, Any]:
    target, keys = HEADS[name]
    loader = transformers.AutoModelForCausalLM
    if families.CASES[target].wrapper:
        loader = transformers.AutoModelForImageTextToText
    checkpoint, _ = write_head(folder, name, {})
    model = loader.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    reference = mtp if keys is None else eagle3 if "eagle3" in name else assistant
    shapes, rows = reference(model, keys, folder)
    logits = torch.stack(rows)
    # A head that scores only some tokens is checked on its best.
    is_whole = logits.isfinite().all()
    ids = torch.tensor([COLUMNS] * len(rows)) if is_whole else logits.topk(len(COLUMNS)).indices
    return {
        "method": f"transformers {transformers.__version__}, float32",
        "shapes": shapes,
        "token_ids": ids.tolist(),
        "logits": rounded(logits.gather(1, ids)),
    }


@torch.no_grad()
def main() -> None:
    transformers.logging.disable_progress_bar()
    recorded = json.loads(RECORDINGS.read_text()) if RECORDINGS.exists() else {}
    for name in sys.argv[1:] or HEADS:
        with TemporaryDirectory() as folder:
            recorded[name] = record(name, Path(folder))
        RECORDINGS.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
