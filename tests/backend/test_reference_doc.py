import re
from pathlib import Path

from despina.errors import ErrorCode
from despina.protocol import tensors

PAGE = (Path(__file__).parents[2] / "docs/grpc.md").read_text(encoding="utf-8")


def test_the_page_lists_every_public_tensor_as_it_is_declared():
    rows = re.findall(r"^\| `(\w+)` \| ([A-Z0-9]+) \| (\[.*?\]) \|", PAGE, re.MULTILINE)
    assert sorted(rows) == sorted(
        (spec.name, spec.datatype, str(list(spec.dims)))
        for spec in (*tensors.INPUTS, *tensors.OUTPUTS)
        if not spec.name.startswith("despina_")
    )


def test_the_page_lists_only_real_error_codes():
    codes = re.findall(r"^\| `(\w+)` \|", PAGE.partition("## Errors")[2], re.MULTILINE)
    assert set() < set(codes) <= set(ErrorCode)
