"""How far each contender's predictions are from the unquantised model's, as mean KL.

The right predictions are llama.cpp's, from an F16 file. Its tool scores only the second half of a
text, so that half is scored for all.
"""

import re
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from despina.convert import SourceSettings, prepare
from despina.engine.scores import log_softmax
from scripts.benchmark.builds import Build
from scripts.benchmark.compare import Peers
from scripts.benchmark.quantization import HELD_OUT, NUM_TOKENS
from tests.support.forward import Forward

_SCORED = slice(NUM_TOKENS // 2, NUM_TOKENS - 1)


def quality(build: Build, peers: Peers) -> dict:
    if not (server := peers.program("llama.cpp", build)):
        raise SystemExit("Quality needs --llama-server, with llama-perplexity beside it.")
    reference = _reference(server, build.gguf(peers.gguf_dir, "F16"))
    model = prepare(build.source(peers.gguf_dir), SourceSettings(quantization=build.quantization))
    gguf, token_ids = build.gguf(peers.gguf_dir), reference.token_ids
    results = {
        "Despina": reference.kl(Forward(model).logprobs(token_ids)),
        "llama.cpp": reference.llama_kl(gguf),
    }
    if python := peers.program("OpenVINO", build):
        results["OpenVINO"] = reference.kl(_openvino_logprobs(python, gguf, token_ids))
    return {name: round(kl, 4) for name, kl in results.items()}


def _openvino_logprobs(python: Path, gguf: Path, token_ids: list[int]) -> np.ndarray:
    worker = Path(__file__).with_name("openvino_logits.py")
    with TemporaryDirectory() as folder:
        np.save(f"{folder}/ids.npy", np.array(token_ids, np.int64))
        subprocess.run([python, worker, gguf, folder], check=True)
        return np.array([log_softmax(row) for row in np.load(f"{folder}/logits.npy")])


class Reference:
    """An unquantised GGUF file's logprobs, as llama.cpp's tool saves them."""

    def __init__(self, server: Path, original: Path) -> None:
        self._folder = TemporaryDirectory()
        text, saved = (Path(self._folder.name, name) for name in ("text", "saved"))
        # The tool wants two contexts' worth of text, even to score one.
        text.write_bytes(HELD_OUT.read_bytes() * 2)
        self._command = [server.with_name("llama-perplexity"), "--ctx-size", str(NUM_TOKENS)]
        self._command += ["--chunks", "1", "--batch-size", str(NUM_TOKENS), "--file", text]
        self._command += ["--kl-divergence-base", saved, "--model"]
        subprocess.run([*self._command, original], check=True, capture_output=True)
        # After five words of header come the tokens. Then each row is two floats, and uint16s.
        words = np.fromfile(saved, np.int32)
        self.token_ids: list[int] = words[5 : 5 + NUM_TOKENS].tolist()
        rows = words[5 + NUM_TOKENS :].reshape(_SCORED.stop - _SCORED.start, -1)
        scales, lowest = np.hsplit(rows[:, :2].view(np.float32), 2)
        self._exact = rows[:, 2:].view(np.uint16)[:, : words[3]] * scales + lowest

    def llama_kl(self, quantised: Path) -> float:
        scoring = [*self._command, quantised, "--kl-divergence"]
        report = subprocess.check_output(scoring, stderr=subprocess.STDOUT, text=True)
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])

    def kl(self, logprobs: np.ndarray) -> float:
        """As the tool reckons it, which leaves out logprobs under -16."""
        exact = self._exact
        terms = np.exp(exact) * (exact - logprobs[_SCORED]) * (exact > -16)
        return float(terms.sum(axis=1).mean())


_reference = cache(Reference)
