"""Records what Transformers makes of a tiny random checkpoint of each family.

Run it from the checkout's root, in an environment of its own that has torch and transformers:

    python -m scripts.references.record_family_logits [CASE ...]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from tests.support.families import (
    CASES,
    COLUMNS,
    POSITIONS,
    RECORDINGS,
    TOKEN_IDS,
    Case,
    write_random,
)

Shapes = dict[str, list[int]]


def record(case: Case, folder: Path) -> dict[str, Any]:
    loader = (
        transformers.AutoModelForImageTextToText
        if case.wrapper
        else transformers.AutoModelForCausalLM
    )
    config = case.config()
    write_random(folder, config, {})
    blank = loader.from_config(transformers.AutoConfig.from_pretrained(folder))
    published, native = (saved_shapes(blank, is_original) for is_original in (True, False))
    forms = {"published": published} | ({} if native == published else {"version_5": native})
    return {
        "method": f"transformers {transformers.__version__}, float32",
        "config_as_version_5_saves_it": json.loads(blank.config.to_json_string()),
        "forms": {
            form: {"shapes": shapes, **run(loader, write_random(folder, config, shapes))}
            for form, shapes in forms.items()
        },
    }


def saved_shapes(model: Any, is_original: bool) -> Shapes:
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=is_original)
        return {
            name: list(each.shape)
            for name, each in load_file(f"{folder}/model.safetensors").items()
        }


def run(loader: Any, folder: Path) -> dict[str, Any]:
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise SystemExit(f"The checkpoint is not what Transformers expects: {report}")
    routes = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, result: routes.append(result[2][POSITIONS]))
    with torch.no_grad():
        output = model(torch.tensor([TOKEN_IDS]), output_hidden_states=True, use_cache=False)
    return {
        "logits": rounded(output.logits[0, POSITIONS][:, COLUMNS]),
        "last_hidden_state": rounded(output.hidden_states[-1][0, -1, COLUMNS]),
        **({"routes": torch.stack(routes, dim=1).tolist()} if routes else {}),
    }


def rounded(values: torch.Tensor) -> Any:
    return values.double().round(decimals=5).tolist()


def main() -> None:
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or CASES:
        with TemporaryDirectory() as folder:
            entry = record(CASES[name], Path(folder))
        (RECORDINGS / f"{name}.json").write_text(json.dumps(entry, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
