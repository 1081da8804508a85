"""Records what llama.cpp's converter makes of the tiny checkpoints.

Run it from the checkout's root, in an environment that has the converter's requirements and
backports.zstd:

    python -m scripts.references.record_gguf LLAMA_CPP [CASE ...]
"""

# ruff: noqa: E402

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.numpy import load_file, save_file

from tests.support import encoder_cases, heads, towers
from tests.support.families import CASES, recording, write_case

# The converter needs its own copy of the `gguf` package. Its `tests` would have hidden ours.
sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import gguf
import transformers
from backports import zstd
from conversion import get_model_class
from conversion.base import ModelType, TextModel, get_model_architecture
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tests.support.gguf_files import (
    GGUF_CASES,
    HEAD_CASES,
    MMPROJ_CASES,
    PATCHES,
    POOLING_CASES,
    patch_base,
)


def published_config(name: str) -> dict[str, Any]:
    """With every key written out, in the spellings that the converter knows."""
    config: dict[str, Any] = recording(name)["config_as_version_5_saves_it"]
    given = CASES[name].config()
    match CASES[name].model_type:
        case "gpt2":
            config["n_ctx"] = config["n_positions"]
        case "granitemoehybrid":
            config["layer_types"] = given["layer_types"]
        case "nemotron_h":
            unwanted = {
                "layers_block_type",
                "layer_types",
                "num_experts_per_tok",
                "n_routed_experts",
            }
            config = {key: value for key, value in config.items() if key not in unwanted}
            config |= given | {"d_head": given["mamba_head_dim"]}
    return config


def convert(name: str, folder: Path, has_head: bool = False) -> bytes:
    config, file = published_config(name), folder / "model.gguf"
    model = get_model_class(get_model_architecture(config, ModelType.TEXT))
    # The converter knows real tokenizers only, and would look for a draft head.
    model.set_vocab, model.no_mtp = TextModel._set_vocab_gpt2, not has_head
    options: dict[str, Any] = dict.fromkeys(GGUF_CASES[name].options, True)
    if name == "nemotron_h":  # Transformers would add the keys of experts, which it has not.
        options["hparams"] = config
    checkpoint = write_case(folder / name, name, config)
    if has_head:
        checkpoint, _ = heads.write_head(folder, name)
        config |= {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}
        (checkpoint / "config.json").write_text(json.dumps(config))
    model(checkpoint, gguf.LlamaFileType.ALL_F32, file, eager=True, **options).write()
    return file.read_bytes()


def answer_in_letters(converter: Any) -> None:
    """The tiny vocabulary has no words for yes and no."""
    converter.is_rerank = converter.is_tied_embeddings = True
    converter.token_true_id, converter.token_false_id = (3 + ord(each) for each in "yn")


def convert_pooling(name: str, folder: Path) -> bytes:
    checkpoint, file = encoder_cases.write_case(folder / name, name), folder / "model.gguf"
    config = json.loads((checkpoint / "config.json").read_text())
    if name == "nomic_bert":
        config |= encoder_cases.NOMICS_KEYS
    elif name == "bert":  # The converter knows no head for pretraining.
        config["architectures"] = ["BertModel"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    model = get_model_class(config["architectures"][0])
    model.set_vocab, model._is_tokenizer_xlmroberta = TextModel._set_vocab_gpt2, lambda _: False
    model._find_rerank_config = answer_in_letters
    converter = model(
        checkpoint,
        gguf.LlamaFileType.ALL_F32,
        file,
        eager=True,
        sentence_transformers_dense_modules=True,
    )
    converter.write()
    return file.read_bytes()


def convert_tower(name: str, folder: Path) -> bytes:
    checkpoint, file = towers.write_seeing(folder / name, name), folder / "mmproj.gguf"
    case, weights = towers.TOWERS[name], checkpoint / "model.safetensors"
    config = transformers.AutoConfig.from_pretrained(checkpoint).to_dict()
    loader = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[
        transformers.CONFIG_MAPPING[config["model_type"]]
    ]
    # It knows SigLIP by the names of published checkpoints, which have no head.
    inner = "vision_tower.vision_model." if name in ("gemma3", "lfm2_vl") else "vision_tower."
    tensors = {k.replace("vision_tower.", inner): v for k, v in load_file(weights).items()}
    save_file({k: v for k, v in tensors.items() if ".head." not in k}, weights)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 36}
    if name.startswith("gemma4"):
        pixels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    elif name == "mistral3":
        pixels = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    (checkpoint / "preprocessor_config.json").write_text(json.dumps(pixels | case.image_processor))
    model = get_model_class(loader.__name__, mmproj=True)
    converter = model(checkpoint, gguf.LlamaFileType.ALL_F32, file, eager=True, hparams=config)
    # It numbers a projector's matrices as if they were layers, and we have too few of those.
    converter.tensor_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    converter.write()
    return file.read_bytes()


def main() -> None:
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    transformers.AutoTokenizer.from_pretrained = (
        transformers.PreTrainedTokenizerFast.from_pretrained
    )
    parameter = zstd.CompressionParameter
    effort = {parameter.compression_level: 19, parameter.enable_long_distance_matching: 1}
    PATCHES.mkdir(exist_ok=True)
    for name in sys.argv[2:] or [*GGUF_CASES, *HEAD_CASES, *POOLING_CASES, *MMPROJ_CASES]:
        with TemporaryDirectory() as folder:
            if name in POOLING_CASES:
                data = convert_pooling(POOLING_CASES[name], Path(folder))
            elif name in HEAD_CASES:
                data = convert(HEAD_CASES[name], Path(folder), has_head=True)
            elif name in MMPROJ_CASES:
                data = convert_tower(MMPROJ_CASES[name], Path(folder))
            else:
                data = convert(name, Path(folder))
        patch = zstd.compress(data, options=effort, zstd_dict=patch_base(name))
        (PATCHES / f"{name}.zst").write_bytes(patch)


if __name__ == "__main__":
    main()
