"""Measures how far quantised weights move a model's predictions from float32.

python -m scripts.benchmark.quantization [MODEL [TEXT_FILE]]
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from despina.convert import PreparedModel, SourceSettings, prepare
from tests.support.forward import Forward, mean_kl

#: English that a model wrote, on which no constant may be tuned.
HELD_OUT = Path(__file__).with_name("held_out.txt")
NUM_TOKENS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("text", nargs="?", type=Path, default=HELD_OUT)
    arguments = parser.parse_args()

    original, ids, exact = unquantized(arguments.model, arguments.text)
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


def unquantized(model: str, text: Path) -> tuple[PreparedModel, list[int], np.ndarray]:
    """The float32 model, the start of the text as its tokens, and its logprobs after each."""
    original = prepare(model, SourceSettings(quantization="none"))
    tokenizer = Tokenizer.from_file(original.folder / "tokenizer.json").compile()
    ids = tokenizer.encode(text.read_text(encoding="utf-8")).ids[:NUM_TOKENS]
    return original, ids, Forward(original, kv_cache_dtype="float32").logprobs(ids)


def data_bytes(prepared: PreparedModel) -> int:
    return prepared.manifest.graph_path(prepared.folder).with_suffix(".onnx.data").stat().st_size


if __name__ == "__main__":
    main()
