"""How far each contender's predictions are from the unquantised model's, as mean KL.

llama.cpp's tool scores only the second half of a text, so that half is scored for all.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from despina.convert import PreparedModel, SourceSettings, prepare
from despina.engine.scores import log_softmax
from scripts.benchmark.builds import Build
from scripts.benchmark.compare import Peers
from scripts.benchmark.quantization import NUM_TOKENS, unquantized
from scripts.benchmark.service import PROSE
from tests.support.forward import Forward, mean_kl

_SCORED = slice(NUM_TOKENS // 2, NUM_TOKENS - 1)


def quality(build: Build, peers: Peers) -> dict:
    _, token_ids, exact = unquantized(build.model, PROSE)
    exact, gguf = exact[_SCORED], build.gguf(peers.gguf_dir)
    model = prepare(build.source(peers.gguf_dir), SourceSettings(quantization=build.quantization))
    results = {"Despina": mean_kl(exact, Forward(model).logprobs(token_ids)[_SCORED])}
    with TemporaryDirectory() as folder:
        if server := peers.program("llama.cpp", build):
            original = build.gguf(peers.gguf_dir, "F16")
            results["llama.cpp"] = Reference.make(server, original, Path(folder)).llama_kl(gguf)
        if python := peers.program("OpenVINO", build):
            theirs = _openvino_logprobs(python, gguf, token_ids, Path(folder))
            results["OpenVINO"] = mean_kl(exact, theirs[_SCORED])
    return {name: round(kl, 4) for name, kl in results.items()}


def _openvino_logprobs(python: Path, gguf: Path, token_ids: list[int], folder: Path) -> np.ndarray:
    np.save(folder / "ids.npy", np.array(token_ids, np.int64))
    subprocess.run(
        [python, Path(__file__).with_name("openvino_logits.py"), gguf, folder], check=True
    )
    return np.array([log_softmax(row) for row in np.load(folder / "logits.npy")])


@dataclass(frozen=True)
class Reference:
    """An unquantised GGUF file's logprobs, as llama.cpp's tool saves them."""

    command: list[Path | str]
    saved: Path

    @classmethod
    def make(cls, server: Path, original: Path, folder: Path) -> Self:
        # The tool wants two contexts' worth of text, even to score one.
        (folder / "text").write_text(PROSE.read_text(encoding="utf-8") * 2, encoding="utf-8")
        command = [server.with_name("llama-perplexity"), "--ctx-size", str(NUM_TOKENS)]
        command += ["--chunks", "1", "--batch-size", str(NUM_TOKENS), "--file", folder / "text"]
        command += ["--kl-divergence-base", folder / "base", "--model"]
        subprocess.run([*command, original], check=True, capture_output=True)
        return cls(command, folder / "base")

    def llama_kl(self, quantised: Path) -> float:
        scoring = [*self.command, quantised, "--kl-divergence"]
        report = subprocess.check_output(scoring, stderr=subprocess.STDOUT, text=True)
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])

    def our_kl(self, model: PreparedModel) -> float:
        """As the tool reckons it, which leaves out logprobs under -16."""
        # After five words of header come the tokens. Then each row is two floats, and uint16s.
        words = np.fromfile(self.saved, np.int32)
        token_ids, vocab_size = words[5 : 5 + NUM_TOKENS].tolist(), words[3]
        ours = Forward(model).logprobs(token_ids)[_SCORED]
        rows = words[5 + NUM_TOKENS :].reshape(len(ours), -1)
        scales, lowest = np.hsplit(rows[:, :2].view(np.float32), 2)
        exact = rows[:, 2:].view(np.uint16)[:, :vocab_size] * scales + lowest
        return float((np.exp(exact) * (exact - ours) * (exact > -16)).sum(axis=1).mean())
