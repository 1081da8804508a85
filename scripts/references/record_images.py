"""Records what Transformers makes of pictures: with a tiny random checkpoint, and with SmolVLM.

Run it from the checkout's root, in an environment of its own with torch, transformers and pillow:

    python -m scripts.references.record_images
"""

import json
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from scripts.references.record_family_logits import rounded
from tests.support import vision
from tests.support.pictures import noise

NUM_TOKENS = 8
NUM_ALTERNATIVES = 5


class Recorder:
    def __init__(self, model: str, tokens_per_tile: int) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.images = Idefics3ImageProcessorPil.from_pretrained(model)
        self.processor = transformers.Idefics3Processor(
            self.images, tokenizer, tokens_per_tile, tokenizer.chat_template
        )
        self.model, report = transformers.Idefics3ForConditionalGeneration.from_pretrained(
            model, dtype=torch.float32, output_loading_info=True
        )
        if any(report.values()):
            raise SystemExit(f"The checkpoint is not what Transformers expects: {report}")

    def tiles(self, picture: Any, **options: Any) -> str:
        pixels = self.images(picture, do_rescale=False, do_normalize=False, **options)
        return vision.fingerprint(np.moveaxis(pixels["pixel_values"][0], 1, -1))

    @torch.no_grad()
    def record(self, case: vision.Case) -> dict[str, Any]:
        messages = [{"role": role, "content": [*map(part, parts)]} for role, *parts in case.turns]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = {"images": [case.pictures], **case.options} if case.pictures else {}
        inputs = self.processor(text=[text], return_tensors="pt", **images)
        embeds = []
        hook = self.model.model.connector.register_forward_hook(
            lambda *call: embeds.append(call[2])
        )
        reply = self.model.generate(
            **inputs, max_new_tokens=NUM_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        hook.remove()
        best = torch.cat(reply.logits).log_softmax(-1).topk(NUM_ALTERNATIVES)
        return {
            "tiles": [self.tiles(picture, **case.options) for picture in case.pictures],
            "prompt_ids": vision.fingerprint(inputs["input_ids"][0], np.int32),
            "embeds": rounded(embeds[0][vision.SAMPLE]) if embeds else [],
            "output_ids": best.indices[:, 0].tolist(),
            "text": self.processor.decode(best.indices[:, 0], skip_special_tokens=True),
            "top_logprobs": rounded(best.values),
        }


def part(content: Any) -> dict[str, str]:
    return {"type": "text", "text": content} if isinstance(content, str) else {"type": "image"}


def main() -> None:
    transformers.logging.disable_progress_bar()
    entries: dict[str, Any] = {
        "method": f"transformers {transformers.__version__}, float32, Pillow"
    }
    with TemporaryDirectory() as folder:
        tiny = Recorder(str(vision.tiny_vision_checkpoint(folder)), vision.TOKENS_PER_TILE)
        entries |= {name: tiny.record(case) for name, case in vision.TINY_CASES.items()}
    real = Recorder(vision.SMOLVLM, 64)
    entries |= {name: real.record(case) for name, case in vision.SMOLVLM_CASES.items()}
    entries["photos"] = [real.tiles(noise(*size)) for size in vision.PHOTO_SIZES]
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    vision.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
