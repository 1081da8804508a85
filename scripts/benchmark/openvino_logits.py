"""Saves the logits that OpenVINO gives for some token ids. It runs in OpenVINO's environment."""

import sys
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai


def main(gguf: Path, folder: Path) -> None:
    # The pipeline gives no logits, but it can save the graph that it builds beside the file.
    link = folder / gguf.name
    link.symlink_to(gguf.resolve())
    genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
    model = openvino.compile_model(next(folder.rglob("openvino_model.xml")), "CPU")
    token_ids = np.load(folder / "ids.npy")[None]
    feeds = {
        "input_ids": token_ids,
        "attention_mask": np.ones_like(token_ids),
        "position_ids": np.arange(token_ids.size)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    np.save(folder / "logits.npy", model.create_infer_request().infer(feeds)[0][0])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
