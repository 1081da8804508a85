"""`despina.LLM` gives what a server gives, bit for bit."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from despina import LLM, RequestError, SetupError
from despina.convert import store
from tests.support.encoders import MINILM
from tests.support.pictures import asking, noise
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import SCRIPTS
from tests.support.server import wait_for
from tests.support.tiny import tiny_checkpoint

PROMPTS = [f"Story {n}" for n in range(9)]
CHAT = [{"role": "user", "content": "Hello"}]
SAMPLED = {"max_tokens": 12, "temperature": 1.5, "seed": 7, "n": 2}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, threads=1, max_num_seqs=2, max_queue_depth=8, dtype="auto") as llm:
        yield llm


def chosen_logprobs(output):
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    return [position[token_id].logprob for position, token_id in pairs]


def test_importing_the_package_imports_nothing_more():
    code = "import sys, despina; print([m for m in sys.modules if 'despina.' in m or m == 'numpy'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_more_prompts_than_the_queue_holds_get_the_servers_bits(llm, tiny_server):
    results = llm.generate(PROMPTS, logprobs=0, **SAMPLED)
    _, served = tiny_server.post("/v1/completions", prompt=PROMPTS, logprobs=0, **SAMPLED)
    assert [(o.text, chosen_logprobs(o)) for result in results for o in result.outputs] == [
        (choice["text"], choice["logprobs"]["token_logprobs"]) for choice in served["choices"]
    ]


def test_its_model_cannot_be_removed_until_it_is_closed(tmp_path):
    with LLM(tiny_checkpoint(tmp_path / "held-by-llm"), threads=1):
        [name] = (each.name for each in store.conversions() if "held-by-llm" in each.name)
        with pytest.raises(SetupError, match="in use"):
            store.remove(name)
    assert store.remove(name)


def test_a_chat_gets_the_servers_bits(llm, tiny_server):
    [result] = llm.chat(CHAT, logprobs=0, **SAMPLED)
    _, served = tiny_server.post("/v1/chat/completions", messages=CHAT, logprobs=True, **SAMPLED)
    for output, choice in zip(result.outputs, served["choices"], strict=True):
        assert chosen_logprobs(output) == [t["logprob"] for t in choice["logprobs"]["content"]]
    assert llm.chat([CHAT, CHAT], logprobs=0, **SAMPLED) == [result, result]


def test_a_picture_gets_the_servers_bits(vision_model, vision_server):
    chat = asking(noise(80, 50), "What is it?")
    with LLM(vision_model, threads=1, quantization="none", kv_cache_dtype="float32") as llm:
        [result] = llm.chat(chat, logprobs=0, **SAMPLED)
    _, served = vision_server.post("/v1/chat/completions", messages=chat, logprobs=True, **SAMPLED)
    tokens = served["choices"][0]["logprobs"]["content"]
    assert chosen_logprobs(result.outputs[0]) == [token["logprob"] for token in tokens]


def test_vectors_are_the_servers(minilm_server):
    texts = [f"Text {n}" for n in range(40)]
    _, served = minilm_server.post("/v1/embeddings", input=texts)
    with LLM(MINILM) as llm:
        np.testing.assert_array_equal(llm.embed(texts), [d["embedding"] for d in served["data"]])
        assert llm.embed("word " * 999, truncate_prompt_tokens=-1, dimensions=8).shape == (1, 8)
        with pytest.raises(RequestError, match=r"Unknown field .*truncate"):
            llm.embed("Hi", truncate=True)
        with pytest.raises(RequestError, match="from text 32: Input 8"):
            llm.embed([*texts, "word " * 999])
        with pytest.raises(RequestError, match="is an embedding model"):
            llm.generate("Hi")


def test_leaving_a_stream_stops_its_reply(llm, caplog):
    caplog.set_level("INFO", "despina.telemetry")
    for _ in llm.stream("Once", max_tokens=2000, n=2, ignore_eos=True):
        break
    wait_for(lambda: caplog.messages)
    assert "outcome=cancelled" in caplog.text
    with pytest.raises(RequestError, match="prompt_logprobs is not streamed"):
        next(llm.stream("Once", prompt_logprobs=0))
    with pytest.raises(RequestError, match="takes one text"):
        next(llm.stream(PROMPTS))


def test_a_tool_call_can_be_sent_back_and_thinking_is_apart(tmp_path):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    chats = [[{"role": "user", "content": cue}] for cue in ("/weather", "/ponder")]
    with LLM(scripted_checkpoint(tmp_path / "scripted", SCRIPTS), threads=1) as llm:
        call, thought = (r.outputs[0] for r in llm.chat(chats, tools=tools, temperature=0))
        turns = [
            {"role": "assistant", "tool_calls": call.tool_calls},
            {"role": "user", "content": "/hello"},
        ]
        [result] = llm.chat(chats[0] + turns, tools=tools, temperature=0)
        *pieces, last = llm.stream(chats[0], tools=tools, temperature=0)
    assert pieces and not any(piece.tool_calls for piece in pieces)
    assert last.tool_calls[0]["function"] == call.tool_calls[0]["function"]
    assert json.loads(call.tool_calls[0]["function"]["arguments"]) == {"city": "Oslo"}
    assert (thought.reasoning, thought.text) == ("Let me see.", "It is four.")
    assert result.outputs[0].text == "Hello there."


def test_token_ids_and_the_returned_seed_repeat_a_reply_from_any_thread(llm):
    [first] = llm.generate("Once")
    token_ids = np.array(first.prompt_token_ids)
    with ThreadPoolExecutor() as threads:
        again = threads.map(lambda p: llm.generate(p, seed=first.seed), [token_ids, [token_ids]])
        assert list(again) == [[first], [first]]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["Hi", [10**6]], {"max_tokens": 4000}, "Prompt 1: prompt holds the token id"),
        (["Hi", 1.5], {}, "Prompt 1: Invalid 'prompt"),
        ("Hi", {"temprature": 0}, "Unknown field 'temprature'"),
        ("Hi", {"return_progress": True}, "return_progress needs a server"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_the_model_usable(llm, prompts, options, words):
    with pytest.raises(RequestError, match=words):
        llm.generate(prompts, **options)
    assert len(llm.generate(PROMPTS, max_tokens=1)) == len(PROMPTS)


def test_a_wrong_setting_is_refused(tiny_model):
    with pytest.raises(SetupError, match="max_model_length is not an option of LLM"):
        LLM(tiny_model, max_model_length=9)


def test_a_model_that_is_closed_or_dropped_leaves_no_thread(tiny_model):
    before = set(threading.enumerate())
    closed, dropped = LLM(tiny_model, threads=1), LLM(tiny_model, threads=1)
    dropped.generate("Hi")
    closed.close()
    del dropped
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(RequestError, match="closed"):
        closed.generate("Hi")
