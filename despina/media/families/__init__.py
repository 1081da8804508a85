"""One processor for each family that sees."""

from typing import Any

from despina.formats.vision import VisionFormat
from despina.media.families.gemma import Gemma3Processor, Gemma4Processor
from despina.media.families.idefics3 import Idefics3Processor
from despina.media.families.lfm2_vl import Lfm2Processor
from despina.media.families.pixtral import PixtralProcessor
from despina.media.families.qwen3_vl import QwenProcessor
from despina.media.processor import Processor

_BY_KIND: dict[str, type[Processor[Any]]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "idefics3": Idefics3Processor,
    "lfm2_vl": Lfm2Processor,
    "pixtral": PixtralProcessor,
    "qwen3_vl": QwenProcessor,
}


def processor_for(form: VisionFormat) -> Processor[Any]:
    return _BY_KIND[form.kind](form)
