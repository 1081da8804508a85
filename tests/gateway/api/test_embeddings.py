import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest

from tests.support.encoders import LONG_TEXT, MINILM, REFERENCE, cosine
from tests.support.server import wait_for

CASES = REFERENCE["cases"]
TEXTS = [case["text"] for case in CASES]


@pytest.fixture(scope="module")
def create(minilm_server):
    with openai.OpenAI(base_url=f"{minilm_server.url}/v1", api_key="-", max_retries=0) as client:
        yield lambda given, **fields: client.embeddings.create(model=MINILM, input=given, **fields)


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


@contextmanager
def long_request(server):
    """Minutes of work, whose client leaves at the end of the block."""
    body = json.dumps({"input": [[2000] * 510] * 2048}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall(head.encode() + body)
        yield


def load(server):
    return server.get("/load")[1]["server_load"]


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_are_those_of_sentence_transformers(create, fields):
    reply = create(TEXTS * 3, **fields)
    for vector, case in zip(vectors(reply), CASES * 3, strict=True):
        assert cosine(vector, case["vector"]) > 0.999
        assert vector == pytest.approx(case["vector"], abs=1e-4)
    num_tokens = 3 * sum(len(case["ids"]) for case in CASES)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (num_tokens, num_tokens)
    assert reply.model == MINILM


def test_ids_give_their_texts_vectors_with_or_without_special_tokens(create):
    wanted = vectors(create(TEXTS[:3]))
    assert vectors(create([case["ids"] for case in CASES[:3]])) == wanted
    assert vectors(create([case["ids"][1:-1] for case in CASES[:3]])) == wanted
    assert vectors(create(CASES[0]["ids"])) == vectors(create(TEXTS[0])) == wanted[:1]
    assert create("a", extra_body={"add_special_tokens": False}).usage.prompt_tokens == 1


def test_dimensions_gives_the_start_of_the_vector_at_unit_length(create):
    start = np.array(CASES[0]["vector"][:32])
    [vector] = vectors(create(TEXTS[0], dimensions=32))
    assert vector == pytest.approx(start / np.linalg.norm(start), abs=1e-4)


@pytest.mark.parametrize(
    ("asked", "length", "side"), [(-1, 512, "right"), (16, 16, "right"), (16, 16, "left")]
)
def test_truncation_is_that_of_sentence_transformers(create, asked, length, side):
    reply = create(LONG_TEXT, extra_body={"truncate_prompt_tokens": asked, "truncation_side": side})
    assert vectors(reply)[0] == pytest.approx(REFERENCE["truncated"][f"{length} {side}"], abs=1e-4)
    assert reply.usage.prompt_tokens == length


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"input": ["a", "a " * 511]}, "input", "Input 1 has 513 tokens but this model's maximum"),
        ({"input": LONG_TEXT}, "input", "more than 512 tokens"),
        ({"input": [[9906, 100_000]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": []}, "input", "'input' is empty"),
        ({"input": [[]]}, "input", "it must be a string"),
        ({"input": [1, "2"]}, "input", "it must be a string"),
        ({"input": ["a"] * 2049}, "input", "up to 2,048"),
        ({"input": "a", "dimensions": 385}, "dimensions", "only 384"),
        ({"input": "a", "truncate_prompt_tokens": 513}, "truncate_prompt_tokens", "1 to 512"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ({"input": "a", "normalize": False}, "normalize", "--pooler-config"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
    ],
)
def test_bad_input_is_a_400_that_says_why(minilm_server, body, param, message):
    status, reply = minilm_server.post("/v1/embeddings", **body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert message in reply["error"]["message"]


def test_a_vector_is_the_same_in_any_company(minilm_server, create):
    alone = {text: vectors(create(text))[0] for text in TEXTS}
    jobs = [TEXTS[start:stop] for start in range(4) for stop in (4, 6, 8)]
    with ThreadPoolExecutor(3) as pool:
        for texts, reply in zip(jobs, pool.map(create, jobs), strict=True):
            assert vectors(reply) == [alone[text] for text in texts]


def test_long_requests_share_the_model_fill_the_queue_and_end_with_their_clients(minilm_server):
    server = minilm_server
    with long_request(server):
        wait_for(lambda: server.get("/v1/status")[1]["num_running"])
        assert server.is_healthy()
        assert server.post("/v1/embeddings", input="a")[0] == 200
        with long_request(server), long_request(server):
            wait_for(lambda: load(server) == 3)
            status, reply = server.post("/v1/embeddings", input="a")
            assert (status, reply["error"]["code"]) == (429, "queue_full")
    wait_for(lambda: load(server) == 0, timeout=30)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/completions", {"prompt": "a", "model": MINILM, "stream": True}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/tokenize", {"prompt": "a"}),
    ],
)
def test_a_request_for_text_is_told_that_this_is_an_embedding_model(minilm_server, path, body):
    status, reply = minilm_server.post(path, **body)
    assert status == 400
    assert "is an embedding model" in reply["error"]["message"]


def test_a_chat_model_says_that_it_gives_no_embeddings(tiny_server):
    status, reply = tiny_server.post("/v1/embeddings", model="tiny", input="a")
    assert status == 400
    assert "is a model that writes text" in reply["error"]["message"]


def test_the_operators_routes_know_the_model(minilm_server, create):
    create("a")
    [card] = minilm_server.get("/v1/models")[1]["data"]
    assert (card["id"], card["max_model_len"], card["task"]) == (MINILM, 512, "embed")
    config = minilm_server.get("/v1/debug/config")[1]["models"][MINILM]
    assert (config["description"]["dimensions"], config["settings"]["max_queue_depth"]) == (384, 3)
    metrics = minilm_server.get("/metrics")[1].splitlines()
    counts = (line for line in metrics if line.startswith("vllm:prompt_tokens_total"))
    [line] = [line for line in counts if 'engine="0"' in line]
    assert float(line.split()[-1]) >= 3
