import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from despina import LLM, RequestError
from tests.support.encoder_cases import TEXTS, recording, write_case
from tests.support.encoders import EMBEDDER, LONG_TEXT, REFERENCE, RERANKER, cosine

RANKING = REFERENCE["ranking"]
QUERY, DOCUMENTS = RANKING["query"], RANKING["documents"]
EXAMPLE = Path(__file__).parents[3] / "examples/ask_documents.py"


@pytest.fixture(scope="module")
def server(retrieval_server):
    return retrieval_server


def scores(server, path="/score", **body):
    status, reply = server.post(path, **body)
    assert status == 200, reply
    return [item["score"] for item in reply["data"]]


def direct(server, model, **tensors):
    path = f"/v2/models/{model.replace('/', '_')}_encoder/generate"
    return server.request("POST", path, tensors, port=server.triton_http_port)[1]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_rerank_orders_documents_by_the_recorded_scores(server, path):
    _, reply = server.post(path, query=QUERY, documents=DOCUMENTS)
    order = np.argsort(RANKING["scores"])[::-1].tolist()
    assert (reply["model"], reply["usage"]["total_tokens"]) == (RERANKER, RANKING["num_tokens"])
    assert reply["results"] == [
        {
            "index": index,
            "document": {"text": DOCUMENTS[index]},
            "relevance_score": pytest.approx(RANKING["scores"][index], abs=1e-4),
        }
        for index in order
    ]


def sigmoid(logit):
    return pytest.approx(1 / (1 + np.exp(-logit)), rel=1e-3)


def test_coheres_route_cuts_a_long_document_and_scores_from_0_to_1(server):
    _, reply = server.post("/v2/rerank", query=QUERY, documents=[*DOCUMENTS, LONG_TEXT])
    logits = [*RANKING["scores"], RANKING["truncated"]["512 right"]]
    assert [(each["index"], each["relevance_score"]) for each in reply["results"]] == [
        (index, sigmoid(logits[index])) for index in np.argsort(logits)[::-1]
    ]


def test_coheres_route_gives_no_negative_cosine(server):
    texts = ["The quarterly dividend was raised.", "Oslo is in Norway."]
    pair = {"model": EMBEDDER, "query": "Where is Oslo?", "documents": texts}
    raw, bounded = (
        server.post(path, **pair)[1]["results"] for path in ("/v1/rerank", "/v2/rerank")
    )
    assert raw[-1]["relevance_score"] < 0
    assert bounded == [each | {"relevance_score": max(each["relevance_score"], 0)} for each in raw]


def test_rerank_answers_texts_as_text_embeddings_inference_does(server):
    order = np.argsort(RANKING["scores"])[::-1].tolist()
    assert server.post("/rerank", query=QUERY, texts=DOCUMENTS)[1] == [
        {"index": index, "score": sigmoid(RANKING["scores"][index])} for index in order
    ]
    fields = {"raw_scores": True, "return_text": True, "truncation_direction": "Left"}
    _, reply = server.post(
        "/rerank", query=QUERY, texts=[LONG_TEXT], truncate_prompt_tokens=16, **fields
    )
    score = pytest.approx(RANKING["truncated"]["16 left"], abs=1e-4)
    assert reply == [{"index": 0, "text": LONG_TEXT, "score": score}]


def test_the_hubs_client_embeds_as_with_text_embeddings_inference(server):
    client, texts = InferenceClient(f"{server.url}/embed", token="none"), ["A cat.", LONG_TEXT]
    _, reply = server.post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)
    expected = np.float32([item["embedding"] for item in reply["data"]])
    np.testing.assert_array_equal(client.feature_extraction(texts), expected)
    [raw] = client.feature_extraction(texts[0], normalize=False)
    assert np.linalg.norm(raw) > 2
    assert raw / np.linalg.norm(raw) == pytest.approx(expected[0], abs=1e-6)


def test_jinas_fields_choose_the_best_few_without_their_text(server):
    documents = [{"text": text} for text in DOCUMENTS]
    fields = {"top_n": 1, "return_documents": False, "use_activation": True}
    [best] = server.post("/v1/rerank", query=QUERY, documents=documents, **fields)[1]["results"]
    probability = pytest.approx(1 / (1 + np.exp(-max(RANKING["scores"]))), abs=1e-5)
    assert best == {"index": np.argmax(RANKING["scores"]), "relevance_score": probability}


def test_a_score_is_the_same_under_every_spelling_and_in_any_company(server):
    together = scores(server, queries=QUERY, documents=DOCUMENTS)
    assert (
        scores(server, "/v1/score", text_1=[QUERY] * len(DOCUMENTS), text_2=DOCUMENTS) == together
    )
    assert [scores(server, queries=QUERY, documents=text)[0] for text in DOCUMENTS] == together
    reply = direct(server, RERANKER, text_input=QUERY, text_pair=DOCUMENTS[0])
    assert reply["scores"] == reply["logits"] == pytest.approx(together[0])


@pytest.mark.parametrize(("length", "side"), [(512, "right"), (16, "right"), (16, "left")])
def test_a_pair_is_cut_as_transformers_cuts_it(server, length, side):
    fields = {"truncate_prompt_tokens": length, "truncation_side": side}
    found = scores(server, queries=QUERY, documents=LONG_TEXT, **fields)
    assert found == pytest.approx([RANKING["truncated"][f"{length} {side}"]], abs=1e-4)


def test_coheres_limit_on_a_document_cuts_it(server):
    cut = scores(server, queries=QUERY, documents=LONG_TEXT, max_tokens_per_doc=7)
    assert cut == scores(server, queries=QUERY, documents="Chapter 0 tells of the river.")
    cut = scores(server, queries=QUERY, documents=LONG_TEXT, max_tokens_per_doc=4000)
    assert cut == pytest.approx([RANKING["truncated"]["512 right"]], abs=1e-4)


def test_a_checkpoint_embeds_at_8_bits_and_scores_by_cosine(server):
    texts = [case["text"] for case in REFERENCE["cases"]]
    reply = server.post("/v1/embeddings", input=texts)[1]
    vectors = [item["embedding"] for item in reply["data"]]
    assert min(map(cosine, vectors, [case["vector"] for case in REFERENCE["cases"]])) > 0.999
    cosines = [cosine(vectors[0], vector) for vector in vectors]
    assert scores(server, model=EMBEDDER, queries=texts[0], documents=texts) == pytest.approx(
        cosines
    )


def test_classify_gives_the_recorded_probabilities_and_names_the_likeliest(server):
    expected = recording("distilbert-classifier")["answers"]
    assert server.post("/classify", input=TEXTS)[1]["data"] == [
        {
            "index": index,
            "label": ["sad", "calm", "glad"][np.argmax(probs)],
            "probs": pytest.approx(probs, abs=1e-4),
            "num_classes": 3,
        }
        for index, probs in enumerate(expected)
    ]
    [raw] = server.post("/classify", input=TEXTS[0], use_activation=False)[1]["data"]
    reply = direct(server, "moods", text_input=TEXTS[0])
    assert reply["logits"] == pytest.approx(raw["probs"])
    assert reply["scores"] == pytest.approx(expected[0], abs=1e-4)


PAIR = {"query": "a", "documents": ["b"]}


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/rerank", {"query": "a"}, "documents", "required"),
        ("/v2/rerank", PAIR | {"documents": []}, "documents", "'documents' is empty"),
        ("/score", {"text_1": "a", "text_2": []}, "text_2", "'text_2' is empty"),
        ("/classify", {"input": []}, "input", "'input' is empty"),
        ("/embed", {"inputs": []}, "inputs", "'inputs' is empty"),
        ("/v1/chat/completions", {"messages": []}, "messages", "'messages' is empty"),
        ("/rerank", {"query": "a", "texts": []}, "documents", "at least one item"),
        ("/rerank", {"query": "a", "texts": [LONG_TEXT], "truncate": False}, "texts", "Pair 0"),
        ("/embed", {"inputs": LONG_TEXT, "truncate": False}, "inputs", "maximum context"),
        ("/embed", {"inputs": "a", "prompt_name": "query"}, "prompt_name", "not supported"),
        ("/classify", {"input": "a", "activation": False}, "activation", "use_activation"),
        ("/rerank", PAIR | {"documents": [{"image": "a"}]}, "documents", "with a 'text'"),
        ("/rerank", PAIR | {"documents": ["a"] * 2049}, "documents", "up to 2,048"),
        ("/rerank", PAIR | {"documents": ["a", "a " * 509]}, "documents", "Pair 1 has 513 tokens"),
        ("/rerank", PAIR | {"top_n": -1}, "top_n", "0"),
        ("/rerank", PAIR | {"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/rerank", PAIR | {"truncate_prompt_tokens": 4}, "truncate_prompt_tokens", "no room"),
        (
            "/rerank",
            PAIR | {"model": "moods"},
            "model",
            "is a classifier, but this route needs a r",
        ),
        ("/score", {"queries": ["a", "b"], "documents": "c"}, "queries", "2 queries and 1"),
        ("/classify", {"input": "a", "model": EMBEDDER}, "model", "call /v1/embeddings"),
        ("/v1/embeddings", {"input": "a", "model": RERANKER}, "model", "call /v1/rerank"),
    ],
)
def test_bad_input_is_a_400_that_says_why(server, path, body, param, message):
    status, reply = server.post(path, **body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert message in reply["error"]["message"]


def test_each_model_is_listed_with_its_task(server):
    tasks = {card["id"]: card["task"] for card in server.get("/v1/models")[1]["data"]}
    assert tasks == {"tiny": "generate", EMBEDDER: "embed", RERANKER: "score", "moods": "classify"}


def test_the_example_finds_the_document_that_has_the_answer(server, tmp_path):
    (tmp_path / "ferry.md").write_text("The ferry leaves at dawn.\n\nTickets cost four crowns.")
    (tmp_path / "soup.txt").write_text("Boil the leeks.\n\nAdd salt.\n\nServe hot.")
    command = [sys.executable, EXAMPLE, tmp_path, "When does the boat go?", "--url", server.url]
    assert "Sources: ferry.md" in subprocess.check_output(command, text=True)


def test_python_gets_the_servers_scores_and_labels(server, tmp_path):
    with LLM(RERANKER, quantization="none", threads=1) as llm:
        for options in ({}, {"use_activation": False}, {"max_tokens_per_doc": 3}):
            served = scores(server, queries=QUERY, documents=DOCUMENTS, **options)
            assert llm.score(QUERY, DOCUMENTS, **options).tolist() == served
        words = [f"word {number}" for number in range(40)]  # More than one call holds.
        pairs = {"queries": words, "documents": words[::-1]}
        assert llm.score(**pairs).tolist() == scores(server, **pairs)
        with pytest.raises(RequestError, match="2 queries and 40 documents"):
            llm.score(["a", "b"], words)

    with LLM(EMBEDDER, threads=1) as llm:
        served = scores(server, model=EMBEDDER, queries=QUERY, documents=DOCUMENTS)
        assert llm.score(QUERY, DOCUMENTS) == pytest.approx(served, abs=1e-7)
        with pytest.raises(RequestError, match="is an embedding model"):
            llm.classify("a")

    moods = write_case(tmp_path / "moods", "distilbert-classifier")
    with LLM(moods, quantization="none", threads=1) as llm:
        found = [(each.label, list(each.probs.values())) for each in llm.classify(TEXTS)]
    served = server.post("/classify", input=TEXTS)[1]["data"]
    assert found == [(each["label"], each["probs"]) for each in served]
