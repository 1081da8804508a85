"""Records the token ids that Transformers gives for the tests' texts and conversations.

Run it from the checkout's root, in an environment of its own that has transformers:

    python -m scripts.references.record_text_tokens
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from tests.support.text_cases import (
    CHATS,
    CONFIG_TEXTS,
    CONFIGS,
    PLAIN,
    RECORDING,
    TEXTS,
    TOKENIZERS,
    write_folder,
)


def load(tokenizer, template):
    with TemporaryDirectory() as folder:
        write_folder(Path(folder), tokenizer, template)
        return transformers.AutoTokenizer.from_pretrained(folder)


def record_texts(name):
    tokenizer = load(name, PLAIN)
    encodings = [tokenizer(text)["input_ids"] for text in TEXTS]
    return [
        {"ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=True)}
        for ids in encodings
    ]


def record_config(tokenizer, model_type, keys):
    with TemporaryDirectory() as folder:
        write_folder(Path(folder), tokenizer, PLAIN, **keys)
        (Path(folder) / "config.json").write_text(json.dumps({"model_type": model_type}))
        return transformers.AutoTokenizer.from_pretrained(folder)(list(CONFIG_TEXTS))["input_ids"]


def record_chat(tokenizer, template, messages, arguments):
    arguments = {"add_generation_prompt": True, **arguments}
    return load(tokenizer, template).apply_chat_template(messages, return_dict=False, **arguments)


if __name__ == "__main__":
    recording = {
        "method": f"transformers {transformers.__version__}",
        "texts": {name: record_texts(name) for name in TOKENIZERS},
        "configs": {name: record_config(*case) for name, case in CONFIGS.items()},
        "chats": {name: record_chat(*case) for name, case in CHATS.items()},
    }
    RECORDING.write_text(json.dumps(recording, separators=(",", ":")) + "\n")
