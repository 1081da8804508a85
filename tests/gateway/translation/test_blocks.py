import json

import pytest

from despina.errors import RequestError
from despina_gateway.translation.blocks import BlocksBody, readable


@pytest.mark.parametrize("name", ["n", "num_return_sequences", "n_cmpl"])
def test_several_choices_are_refused_under_any_name(name):
    assert BlocksBody.model_validate({name: 1}).options.n == 1
    with pytest.raises(RequestError, match=f"'{name}' is not supported"):
        BlocksBody.model_validate({name: 2})


def test_a_replayed_call_keeps_all_of_its_arguments():
    call = {"type": "mcp_tool_use", "input": {"id": 7, "caller": "Sales"}}
    assert json.loads(readable(call | {"id": "mcptoolu_1"})) == call
