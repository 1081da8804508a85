"""Times a prompt on Gemma 4 E2B's shape, with and without skipping the layers that share KV.

python -m scripts.benchmark.shared_kv [--tokens 1000] [--rounds 3]
"""

import argparse
import statistics
import time
from unittest.mock import patch

import numpy as np

from despina.convert import SourceSettings, prepare
from despina.runners import open_runner
from despina.runners.direct import run_sequence
from despina.settings import DecoderSettings
from scripts.benchmark.random_gguf import random_gguf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = prepare(str(random_gguf("gemma-4-e2b")), SourceSettings())
    runners = {"skipping": open_runner(model.folder, model.manifest, DecoderSettings())}
    with patch("despina.runners.paged.runner.skip_shared_layers"):
        runners["every layer"] = open_runner(model.folder, model.manifest, DecoderSettings())
    for runner in runners.values():  # It reads the weights from disk.
        run_sequence(runner, [0])
    rates = {name: [] for name in runners}
    for prompt in np.random.default_rng(0).integers(2**18, size=(args.rounds, args.tokens)):
        logits = []
        for name, runner in runners.items():
            began = time.perf_counter()
            logits.append(run_sequence(runner, prompt.tolist(), num_outputs=1))
            rates[name].append(args.tokens / (time.perf_counter() - began))
        assert np.array_equal(*logits), "The logits differ."
    skipping, whole = map(statistics.median, rates.values())
    print(
        f"first token: {skipping:.0f} tokens a second, against {whole:.0f} with every layer: "
        f"{skipping / whole:.2f} times, with the same bits"
    )


if __name__ == "__main__":
    main()
