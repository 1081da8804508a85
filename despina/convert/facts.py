"""What whoever writes a graph tells the rest of the conversion about it."""

from dataclasses import dataclass, field
from typing import Literal

from despina.formats.vision import VisionFormat


@dataclass(frozen=True)
class GraphFacts:
    runner: Literal["paged", "stock", "bls"]
    quantization: str
    context_length: int
    #: Where in the source its tokenizer and config files are looked for, before the root.
    subfolder: str = ""
    vision: VisionFormat | None = None
    long_context_length: int | None = None
    skipped_towers: list[str] = field(default_factory=list)
