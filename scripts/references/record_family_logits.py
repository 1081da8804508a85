"""Records the logits that Transformers gives for a tiny random checkpoint of each family.

Run it from the checkout's root, in an environment of its own that has torch and transformers:

    python -m scripts.references.record_family_logits
"""

import json
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from tests.support.families import CASES, COLUMNS, POSITIONS, RECORDING, TOKEN_IDS, Case


def record(case: Case) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            case.write(folder),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if any(report.values()):
            raise SystemExit(f"The checkpoint is not what Transformers expects: {report}")
        with torch.no_grad():
            output = model(torch.tensor([TOKEN_IDS]), output_hidden_states=True)
    return {
        "config_as_version_5_saves_it": json.loads(model.config.to_json_string()),
        "logits": rounded(output.logits[0, POSITIONS][:, COLUMNS]),
        "last_hidden_state": rounded(output.hidden_states[-1][0, -1, COLUMNS]),
    }


def rounded(values: torch.Tensor) -> Any:
    return values.double().round(decimals=5).tolist()


def main() -> None:
    transformers.logging.disable_progress_bar()
    entries = {"method": f"transformers {transformers.__version__}, float32"}
    entries |= {name: record(case) for name, case in CASES.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
