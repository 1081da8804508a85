import re
from pathlib import Path

from despina.errors import ErrorCode
from despina.protocol import tensors

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_lists_every_public_tensor_as_it_is_declared():
    page = (DOCS / "reference/triton.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([A-Z0-9]+) \| (\[.*?\]) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted(
        (spec.name, spec.datatype, str(list(spec.dims)))
        for spec in (*tensors.INPUTS, *tensors.OUTPUTS)
        if not spec.name.startswith("despina_")
    )


def test_the_page_lists_only_real_error_codes():
    page = (DOCS / "grpc.md").read_text(encoding="utf-8")
    codes = re.findall(r"^\| `(\w+)` \|", page.partition("## Errors")[2], re.MULTILINE)
    assert set() < set(codes) <= set(ErrorCode)
