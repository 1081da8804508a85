"""Measures how far quantised weights and KV move a model's predictions from float32.

python -m scripts.measure_quantization [MODEL [TEXT_FILE]]
"""

import argparse
from pathlib import Path

from tokenizers import Tokenizer

from despina.convert import PreparedModel, SourceSettings, prepare
from tests.support.forward import Forward, mean_kl

NUM_TOKENS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("text", nargs="?", type=Path, default="tests/data/reference/prose.txt")
    arguments = parser.parse_args()

    original = prepare(arguments.model, SourceSettings(quantization="none"))
    tokenizer = Tokenizer.from_file(original.folder / "tokenizer.json").compile()
    ids = tokenizer.encode(arguments.text.read_text(encoding="utf-8")).ids[:NUM_TOKENS]
    exact = Forward(original, kv_cache_dtype="float32").logprobs(ids)
    print(f"{arguments.model}, {len(ids)} tokens")
    for settings in (SourceSettings(quantization="int8"), SourceSettings(quantization="int4")):
        prepared = prepare(arguments.model, settings)
        logprobs = Forward(prepared).logprobs(ids)
        same = (logprobs.argmax(axis=1) == exact.argmax(axis=1)).mean()
        bits = 32 * data_bytes(prepared) / data_bytes(original)
        print(
            f"{settings.quantization}: mean KL {mean_kl(exact, logprobs):.4f}, same top token "
            f"{same:.1%}, {data_bytes(prepared) / 1e6:.0f} MB, {bits:.2f} bits a weight"
        )
    for dtype in ("float16", "int8", "fp8_e4m3", "fp8_e5m2"):
        logprobs = Forward(original, kv_cache_dtype=dtype).logprobs(ids)
        print(f"float32 weights, {dtype} KV: mean KL {mean_kl(exact, logprobs):.6f}")


def data_bytes(prepared: PreparedModel) -> int:
    return prepared.manifest.graph_path(prepared.folder).with_suffix(".onnx.data").stat().st_size


if __name__ == "__main__":
    main()
