"""Records what Transformers' Whisper makes of some sounds, with a tiny random checkpoint.

Run it from the checkout's root, in an environment of its own with torch and transformers:

    python -m scripts.references.record_speech
"""

import json
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from scripts.references.record_family_logits import rounded
from tests.support import speech


@torch.no_grad()
def record(model: Any, tokenizer: Any, case: speech.Case) -> dict[str, Any]:
    whole = {"truncation": False, "padding": "longest"} if case.seconds > 30 else {}
    features = transformers.WhisperFeatureExtractor()(
        case.samples / np.float32(2**15), sampling_rate=speech.RATE, return_tensors="pt", **whole
    ).input_features
    options = {"task": "transcribe", **case.hearing}
    options["return_timestamps"] = options.pop("timestamps", False)
    if case.prompt:
        words = tokenizer.encode(f" {case.prompt}", split_special_tokens=True)
        options["prompt_ids"] = torch.tensor([model.generation_config.prev_sot_token_id, *words])
    [segments] = model.generate(features, return_segments=True, **options)["segments"]
    [language] = model.detect_language(features)
    start = torch.tensor([[model.generation_config.decoder_start_token_id]])
    first = model(features[..., :3000], decoder_input_ids=start)
    no_speech = tokenizer.convert_tokens_to_ids("<|nocaptions|>")
    return {
        "no_speech_logprob": round(float(first.logits[0, 0].log_softmax(-1)[no_speech]), 5),
        "features": rounded(features[0][speech.SAMPLE]),
        "rows": rounded(first.encoder_last_hidden_state[0].T[speech.SAMPLE]),
        "language": tokenizer.decode(language).strip("<|>"),
        "segments": [
            {"end": round(float(each["end"]), 2), "tokens": each["tokens"].tolist()}
            for each in segments
        ],
    }


def main() -> None:
    entries: dict[str, Any] = {"method": f"transformers {transformers.__version__}, float32"}
    with TemporaryDirectory() as folder:
        speech.tiny_whisper_checkpoint(folder)
        model, report = transformers.WhisperForConditionalGeneration.from_pretrained(
            folder, output_loading_info=True
        )
        if any(report.values()):
            raise SystemExit(f"The checkpoint is not what Transformers expects: {report}")
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        entries |= {name: record(model, tokenizer, case) for name, case in speech.CASES.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    speech.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
