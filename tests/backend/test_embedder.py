import json

import pytest

from tests.support.direct import Direct, Refused
from tests.support.encoders import MINILM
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
