import json
import re

import numpy as np
import pytest

from tests.support.direct import Direct, Refused
from tests.support.encoders import MINILM
from tests.support.server import wait_for
from tests.support.wire import answer


def test_vllms_embedding_request_gives_the_gateways_vector(minilm_server):
    direct = Direct(minilm_server, MINILM)
    asked = json.dumps({"input": "A cat.", "pooling_params": {"dimensions": [8]}})
    [reply] = direct.call(embedding_request=asked, text_input="", return_num_input_tokens=True)

    expected = answer(minilm_server, "/v1/embeddings", input="A cat.", dimensions=8)
    assert json.loads(reply["text_output"][0]) == expected["data"][0]["embedding"]
    assert reply["num_input_tokens"] == [expected["usage"]["prompt_tokens"]]
    with pytest.raises(Refused, match="embedding_request"):
        direct.call(text_input="A cat.")


def test_every_way_to_a_vector_leaves_one_line(minilm_server):
    asked = json.dumps({"input": "A cat."})
    Direct(minilm_server, MINILM).call(request_id="line-1", embedding_request=asked)
    with pytest.raises(Refused):
        Direct(minilm_server, MINILM).call(request_id="line-2", embedding_request="{}")
    texts = np.array([[b"A cat."], [b"A dog."]], object)
    Direct(minilm_server, f"{MINILM}_encoder").call(request_id="line-3", text_input=texts)

    minilm_server.request(
        "POST", "/v1/embeddings", {"input": "A cat."}, headers={"X-Request-Id": "line-4"}
    )
    minilm_server.request(
        "POST", "/api/embed", {"input": "A cat."}, headers={"X-Request-Id": "line-5"}
    )

    def lines():
        pattern = r"request=line-(\d) via=(\w+) .* outcome=(\w+) prompt_tokens=(\d+)"
        return sorted(map(" ".join, re.findall(pattern, minilm_server.log)))

    expected = [
        "1 triton stop 5",
        "2 triton invalid_request 0",
        "3 triton stop 10",
        "4 gateway stop 5",
        "5 gateway stop 5",
    ]
    wait_for(lambda: len(lines()) >= len(expected))
    assert lines() == expected
