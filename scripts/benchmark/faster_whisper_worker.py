"""Runs faster-whisper in its own environment: a line of files in, and a line of their texts out."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE, WINDOW_SECONDS = 16_000, 30
GREEDY = {"language": "en", "beam_size": 1, "condition_on_previous_text": False}


def one_by_one(audio: np.ndarray) -> str:
    is_short = len(audio) <= WINDOW_SECONDS * RATE
    segments, _ = model.transcribe(audio, without_timestamps=is_short, **GREEDY)
    return "".join(segment.text for segment in segments)


def in_batches(audios: list[np.ndarray]) -> list[str]:
    """It batches only within a file. So short ones are joined, and a long one is cut at pauses."""
    transcribe = BatchedInferencePipeline(model).transcribe
    if max(map(len, audios)) > WINDOW_SECONDS * RATE:
        return ["".join(each.text for each in transcribe(audio, **GREEDY)[0]) for audio in audios]
    ends = np.cumsum([len(audio) / RATE for audio in audios])
    clips = [{"start": start, "end": end} for start, end in zip([0, *ends], ends, strict=False)]
    segments, _ = transcribe(np.concatenate(audios), clip_timestamps=clips, **GREEDY)
    return [segment.text for segment in segments]


if __name__ == "__main__":
    folder, threads, workers, is_batched = sys.argv[1], *map(int, sys.argv[2:])
    model = WhisperModel(
        folder, "cpu", compute_type="int8", cpu_threads=threads, num_workers=workers
    )
    with ThreadPoolExecutor(workers) as pool:
        for line in sys.stdin:
            audios = list(pool.map(decode_audio, json.loads(line)))
            texts = in_batches(audios) if is_batched else list(pool.map(one_by_one, audios))
            print(json.dumps(texts), flush=True)
