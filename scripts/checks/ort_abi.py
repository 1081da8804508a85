"""Checks our short ONNX Runtime header against the real one, which conda-forge's package has.

micromamba create -p ort --no-deps -c conda-forge onnxruntime-cpp
python scripts/checks/ort_abi.py ort/include/onnxruntime/core/session/onnxruntime_c_api.h
"""

import argparse
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

OURS = Path(__file__).parents[2] / "despina/kernels/src/ort_abi.h"
CONSTANTS = {
    "TYPE_FLOAT": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT",
    "TYPE_UINT8": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8",
    "TYPE_INT32": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32",
    "TYPE_INT64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64",
    "INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    "REQUIRED": "INPUT_OUTPUT_REQUIRED",
    "OPTIONAL": "INPUT_OUTPUT_OPTIONAL",
    "DEFAULT_MEMORY": "OrtMemTypeDefault",
}


def expressions() -> dict[str, str]:
    """Each C expression under our header, with the one that must equal it under the real header."""
    text = OURS.read_text()
    slots = re.findall(r"X\((\d+), [^,]+, (\w+),", text)
    fields = re.findall(r"\*([A-Z]\w+)[);]", text.partition("struct OrtCustomOp {")[2])
    offsets = ["offsetof(OrtApiBase, GetApi)", *(f"offsetof(OrtCustomOp, {f})" for f in fields)]
    return (
        {slot: f"offsetof(OrtApi, {name}) / sizeof(void *)" for slot, name in slots}
        | {offset: offset for offset in offsets}
        | CONSTANTS
    )


def evaluate(header: Path, values: list[str]) -> list[str]:
    prints = "".join(f'printf("%ld ", (long)({value}));' for value in values)
    source = f'#include <stdio.h>\n#include <stddef.h>\n#include "{header.resolve()}"\n'
    with TemporaryDirectory() as scratch:
        command = ["cc", "-x", "c", "-", "-o", f"{scratch}/print"]
        subprocess.run(command, input=f"{source}int main(void) {{{prints}}}", text=True, check=True)
        return subprocess.check_output(command[-1], text=True).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path)
    pairs = expressions()
    ours = evaluate(OURS, list(pairs))
    real = evaluate(parser.parse_args().header, list(pairs.values()))
    wrong = [name for name, a, b in zip(pairs.values(), ours, real, strict=True) if a != b]
    if wrong:
        raise SystemExit(f"These differ from the real header: {', '.join(wrong)}")
    print(f"All {len(pairs)} slots, offsets and constants match.")


if __name__ == "__main__":
    main()
