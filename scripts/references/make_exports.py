"""Exports models with Optimum and onnxruntime-genai. Run it through make_exports.sh."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import torch
from optimum.exporters.onnx import export, main_export
from optimum.exporters.onnx.model_configs import LlamaOnnxConfig
from optimum.onnx import merge_decoders
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
WITH_PAST = "text-generation-with-past"

# The logits are wider than the tokenizer's 257 ids, and the head size is not hidden size / heads.
TINY = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.2}
TINY_LLAMA = TINY | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
TINY_GPT2 = TINY | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256}
PROMPTS = [
    "Hi",
    "The quick brown fox jumps over the lazy dog, twice over.",
    "One, two, three, four",
]
REPLY_TOKENS = 12


def export_with_optimum(model, out, task, **options):
    main_export(str(model), out, task=task, do_validation=False, **options)


def build_with_genai(source_flag, model, out, precision, *options):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", source_flag, model]
        command += ["-o", out, "-p", precision, "-e", "cpu", "-c", cache]
        command += ["--extra_options", "hf_token=false", *options]
        newer_transformers = {"PYTHONPATH": str(Path(sys.prefix, "for-genai"))}
        subprocess.run(command, env=os.environ | newer_transformers, check=True)


def export_merged(checkpoint, out):
    """Optimum's command no longer merges decoders, but its merging function is still there."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint).eval()
    parts = [out / "first.onnx", out / "later.onnx"]
    shutil.copytree(checkpoint, out, ignore=shutil.ignore_patterns("*.safetensors"))
    for has_past, part in enumerate(parts):
        config = LlamaOnnxConfig(
            model.config, "text-generation", use_past=True, use_past_in_inputs=bool(has_past)
        )
        export(model, config, part)
    merge_decoders(*parts, save_path=out / "decoder_model_merged.onnx", strict=False)
    for part in parts:
        part.unlink()


def make_real(out):
    build_with_genai("-m", SMOLLM2, out / "smollm2-genai-int4", "int4")
    export_with_optimum(SMOLLM2, out / "smollm2-with-past", WITH_PAST)
    export_with_optimum(SMOLLM2, out / "smollm2-no-cache", "text-generation")
    export_with_optimum(DISTILGPT2, out / "distilgpt2-with-past", WITH_PAST)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def save_tiny_checkpoint(folder, model_type, settings):
    """Saves a random model, and returns its greedy completions by Transformers."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    tokenizer = byte_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return [complete(model, tokenizer, prompt) for prompt in PROMPTS]


@torch.no_grad()
def complete(model, tokenizer, prompt):
    prompt_ids, output_ids, logprobs = tokenizer.encode(prompt), [], []
    for _ in range(REPLY_TOKENS):
        logits = model(torch.tensor([prompt_ids + output_ids])).logits[0, -1]
        output_ids.append(int(logits[: len(tokenizer)].argmax()))
        logprobs.append(round(float(logits.log_softmax(-1)[output_ids[-1]]), 5))
    return {
        "prompt": prompt,
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "logprobs": logprobs,
    }


def make_tiny(out):
    with tempfile.TemporaryDirectory() as scratch:
        llama, gpt2, qwen3 = (Path(scratch, name) for name in ("llama", "gpt2", "qwen3"))
        reference = {
            "llama": save_tiny_checkpoint(llama, "llama", TINY_LLAMA),
            "gpt2": save_tiny_checkpoint(gpt2, "gpt2", TINY_GPT2),
            "qwen3": save_tiny_checkpoint(qwen3, "qwen3", TINY_LLAMA),
        }
        export_with_optimum(llama, out / "llama-no-cache", "text-generation")
        export_with_optimum(llama, out / "llama-with-past", WITH_PAST)
        export_with_optimum(llama, out / "llama-float16", WITH_PAST, dtype="fp16")
        export_merged(llama, out / "llama-merged")
        export_with_optimum(gpt2, out / "gpt2-with-past", WITH_PAST)
        build_with_genai("-i", llama, out / "llama-genai-int4", "int4")
        build_with_genai("-i", llama, out / "llama-genai-pruned", "fp32", "prune_lm_head=true")
        build_with_genai("-i", qwen3, out / "qwen3-genai", "fp32")
    (out / "reference.json").write_text(json.dumps(reference) + "\n")
    keep_one_tokenizer(out)
    for path in out.glob("*/*.onnx"):
        drop_annotations(path)


def keep_one_tokenizer(out):
    (out / "tokenizer").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        for path in sorted(out.glob(f"*-*/{name}")):
            path.replace(out / "tokenizer" / name)


def drop_annotations(path):
    """Exporters note stack traces in a graph, which are large and name this machine's paths."""
    model = onnx.load(path, load_external_data=False)
    onnx.helper.strip_doc_string(model)
    for node in model.graph.node:
        del node.metadata_props[:]
    path.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["real", "tiny"])
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    {"real": make_real, "tiny": make_tiny}[arguments.size](arguments.out)
