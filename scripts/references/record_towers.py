"""Records what Transformers makes of pictures, a video and sounds, for each tiny checkpoint.

Run it from the checkout's root, in an environment of its own that has torch, torchvision,
transformers, num2words and pillow:

    python -m scripts.references.record_towers [CASE ...]

Some processors exist only for torchvision, whose scaling is a level off Pillow's here and there.
They are made to scale with Pillow, as the others do.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from torchvision.transforms.v2 import functional
from transformers.video_utils import VideoMetadata

from scripts.references.record_family_logits import rounded, saved_shapes
from tests.support.towers import FRAME_RATE, RECORDINGS, TOWERS, Seeing, Sound, Video, write_seeing

NUM_TOKENS = 3
NUM_ALTERNATIVES = 5

_NAMES = {
    "image_token": "<image>",
    "video_token": "<video>",
    "audio_token": "<sound>",
    "boa_token": "<hush>",
    "eoa_token": "[IMG_END]",
    **dict.fromkeys(("boi_token", "vision_start_token"), "<start>"),
    **dict.fromkeys(("eoi_token", "vision_end_token"), "<end>"),
}


def resize_with_pillow(pixels: Any, size: Any, interpolation: Any = 2, **_: Any) -> Any:
    name = getattr(interpolation, "name", None) or Image.Resampling(interpolation).name
    frames = pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 2, 3, 1).numpy()
    scaled = [Image.fromarray(each).resize(size[::-1], Image.Resampling[name]) for each in frames]
    return torch.tensor(np.array(scaled)).permute(0, 3, 1, 2).reshape(*pixels.shape[:-2], *size)


def open_processor(case: Seeing, folder: Path) -> Any:
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        extra_special_tokens=_NAMES,
        pad_token="<|im_end|>",
    )
    images, videos = case.image_processor, case.video_processor or case.image_processor
    match case.config["model_type"]:
        case "smolvlm":
            pair = hf.SmolVLMImageProcessorPil(**images), hf.SmolVLMVideoProcessor(**videos)
            return hf.SmolVLMProcessor(pair[0], tokenizer, pair[1], image_seq_len=16)
        case "gemma3":
            return hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(**images), tokenizer, None, 36)
        case "gemma4":
            channels = case.config.get("audio_config", {}).get("subsampling_conv_channels", [128])
            return hf.Gemma4Processor(
                hf.Gemma4AudioFeatureExtractor(feature_size=channels[0]),
                hf.Gemma4ImageProcessorPil(**images),
                tokenizer,
                hf.Gemma4VideoProcessor(**videos),
            )
        case "gemma4_unified":
            return hf.Gemma4UnifiedProcessor(
                hf.Gemma4UnifiedAudioFeatureExtractor(),
                hf.Gemma4UnifiedImageProcessor(**images),
                tokenizer,
                hf.Gemma4UnifiedVideoProcessor(**videos),
            )
        case "mistral3":
            pictures = hf.PixtralImageProcessorPil(**images)
            return hf.PixtralProcessor(pictures, tokenizer, 4, 2, image_token="<image>")
        case "lfm2_vl":
            return hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(**images), tokenizer)
    pair = hf.Qwen2VLImageProcessorPil(**images), hf.Qwen3VLVideoProcessor(**videos)
    return hf.Qwen3VLProcessor(pair[0], tokenizer, pair[1])


def process(processor: Any, case: Seeing, parts: list[Any]) -> Any:
    content, media = [], dict[str, Any]()
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif isinstance(part, Sound):
            content.append({"type": "audio"})
            media.setdefault("audio", []).append(part.samples / np.float32(2**15))
        elif isinstance(part, Video):
            content.append({"type": "video"})
            seconds = part.num_frames / FRAME_RATE
            about = VideoMetadata(part.num_frames, FRAME_RATE, duration=seconds)
            media = {"videos": [np.array(part.frames)], "video_metadata": [about]}
            media["do_sample_frames"] = True
        else:
            content.append({"type": "image"})
            media.setdefault("images", [[]])[0].append(part)
    # Gemma 3's processor would put its own defaults over these.
    media |= {key: value for key, value in case.image_processor.items() if "pan_and" in key}
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=case.template,
        add_generation_prompt=True,
        tokenize=False,
    )
    return processor(text=[text], return_tensors="pt", **media)


@torch.no_grad()
def record(name: str, folder: Path) -> dict[str, Any]:
    case, loader = TOWERS[name], hf.AutoModelForImageTextToText
    blank = loader.from_config(hf.AutoConfig.from_pretrained(write_seeing(folder, name, {})))
    shapes = saved_shapes(blank, is_original=True)
    model, report = loader.from_pretrained(
        write_seeing(folder, name, shapes),
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"The checkpoint is not what Transformers expects: {report}")
    processor = open_processor(case, folder)
    entry = {"method": f"transformers {hf.__version__}, float32, Pillow", "shapes": shapes}
    for title, parts in case.prompts.items():
        inputs = process(processor, case, parts)
        reply = model.generate(
            **inputs,
            max_new_tokens=NUM_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(reply.logits).log_softmax(-1).topk(NUM_ALTERNATIVES)
        entry[title] = {
            "prompt_ids": inputs["input_ids"][0].tolist(),
            "output_ids": best.indices[:, 0].tolist(),
            "top_logprobs": rounded(best.values),
        }
    return entry


def main() -> None:
    hf.logging.disable_progress_bar()
    functional.resize = resize_with_pillow
    RECORDINGS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or TOWERS:
        with TemporaryDirectory() as folder:
            entry = record(name, Path(folder))
        (RECORDINGS / f"{name}.json").write_text(json.dumps(entry, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
