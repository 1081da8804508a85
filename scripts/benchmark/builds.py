"""The models on which the servers are compared, and what each is put through."""

from dataclasses import dataclass
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
#: scripts/benchmark/random_hybrid.py makes this folder, beside the GGUF files.
RANDOM_HYBRID = "qwen3_5-0.8B-random"
#: The type of a peer's file, and ours that compares with it. We read any other type from the file.
_QUANTIZATIONS = {"Q8_0": "int8", "Q4_0": "int4"}
_BASICS = ("solo", "crowd", "first token")


@dataclass(frozen=True)
class Build:
    model: str
    gguf_type: str
    #: Names of workloads, "quality" and "first start".
    trials: tuple[str, ...]
    #: Those that the quick mode runs.
    quick: tuple[str, ...] = ()
    #: The peers that cannot open its GGUF.
    without: tuple[str, ...] = ()

    @property
    def quantization(self) -> str:
        return _QUANTIZATIONS.get(self.gguf_type, "auto")

    @property
    def is_trained(self) -> bool:
        return self.model != RANDOM_HYBRID

    def source(self, gguf_dir: Path) -> str:
        """What Despina serves."""
        if self.gguf_type not in _QUANTIZATIONS:
            return str(self.gguf(gguf_dir))
        return str(gguf_dir / self.model) if self.model == RANDOM_HYBRID else self.model

    def gguf(self, gguf_dir: Path, gguf_type: str = "") -> Path:
        path = gguf_dir / f"{self.model.rpartition('/')[2]}-{gguf_type or self.gguf_type}.gguf"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. docs/performance.md says how to make it.")
        return path


def _file(gguf_type: str, *without: str) -> Build:
    trials = ("solo", "first token", "quality", "first start")
    return Build(SMOLLM2.format("1.7B"), gguf_type, trials, without=without)


#: What the README's chart shows.
HEADLINES = OWN_4_BITS, USUAL_FILE = "SmolLM2-1.7B, 4 bits", "SmolLM2-1.7B, Q4_K_M"
BUILDS = {
    OWN_4_BITS: Build(
        SMOLLM2.format("1.7B"), "Q4_0", (*_BASICS, "quality"), quick=("solo", "first token")
    ),
    "SmolLM2-1.7B, 8 bits": Build(SMOLLM2.format("1.7B"), "Q8_0", ("solo", "first token")),
    USUAL_FILE: _file("Q4_K_M"),
    **{f"SmolLM2-1.7B, {kind}": _file(kind, "OpenVINO") for kind in ("IQ4_XS", "Q3_K_M", "Q2_K")},
    "SmolLM2-360M, 8 bits": Build(
        SMOLLM2.format("360M"),
        "Q8_0",
        (*_BASICS, "long crowd", "shared prompt", "long prompt", "quality"),
        quick=_BASICS,
    ),
    "SmolLM2-360M, 4 bits": Build(SMOLLM2.format("360M"), "Q4_0", ("quality",)),
    "SmolLM3-3B, 4 bits": Build(
        "HuggingFaceTB/SmolLM3-3B", "Q4_0", ("solo", "first token", "agent"), without=("OpenVINO",)
    ),
    "Granite 1B-A400M, 8 bits": Build(
        GRANITE,
        "Q8_0",
        (*_BASICS, "agent", "quality"),
        without=("OpenVINO",),
    ),
    "Qwen3.5-0.8B's shape, 8 bits": Build(
        RANDOM_HYBRID, "Q8_0", _BASICS, without=("ik_llama.cpp", "OpenVINO")
    ),
}
