"""Says what Despina makes of published configs, with no weights and no network.

    python -m scripts.checks.configs FOLDER

FOLDER holds a JSON file for each model. NAME_hf_quant_config.json goes with NAME_config.json, as in
ai-dynamo/aiconfigurator's model_configs. It fails if any config ends in an exception that is no
refusal.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from despina.convert import SourceSettings
from despina.convert.identify import identify
from despina.errors import SetupError
from despina.sources.source import FolderSource

SCHEME_FILE = "hf_quant_config.json"


def judge(config):
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").symlink_to(config.absolute())
        scheme = config.with_name(config.name.removesuffix("config.json") + SCHEME_FILE)
        (folder / SCHEME_FILE).symlink_to(scheme.absolute())  # A broken link is not listed.
        (folder / "model.safetensors").touch()
        source = FolderSource(folder)
        source.name = source.origin = "It"
        try:
            with identify(source, SourceSettings()) as identity:
                checkpoint, model = identity.weights
        except SetupError as error:
            return "refused", str(error).partition(". ")[0]
        except Exception as error:
            return "CRASHED", repr(error)
    family, stored = identity.config["model_type"], checkpoint.quantization or "floats"
    return "accepted", f"{family}, {identity.task}, {model.context_length:,} tokens, {stored}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    verdicts = Counter()
    for config in sorted(parser.parse_args().folder.glob("*.json")):
        if not config.name.endswith(SCHEME_FILE):
            verdict, details = judge(config)
            verdicts[verdict] += 1
            print(f"{verdict:8}  {config.stem}: {details}")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()) or "No configs.")
    sys.exit(not verdicts or "CRASHED" in verdicts)


if __name__ == "__main__":
    main()
