from tests.support.wire import CHAT_TOOLS, answer, refusal, user


def test_text_comes_back_from_its_tokens(scripted_server):
    text = "Día 🙂 <|im_end|>"
    reply = answer(scripted_server, "/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert (reply["token_strs"][-1], reply["max_model_len"]) == ("<|im_end|>", 4096)
    assert answer(scripted_server, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}


def test_a_conversation_counts_as_it_does_in_a_chat(scripted_server):
    request = {"messages": user("/hello"), "tools": CHAT_TOOLS}
    usage = answer(scripted_server, "/v1/chat/completions", **request)["usage"]
    assert answer(scripted_server, "/tokenize", **request)["count"] == usage["prompt_tokens"]


def test_nothing_has_no_tokens(scripted_server):
    assert answer(scripted_server, "/tokenize", prompt="")["tokens"] == []
    assert answer(scripted_server, "/detokenize", tokens=[]) == {"prompt": ""}


def test_bad_requests_are_refused(scripted_server):
    assert "exactly one" in refusal(scripted_server, "/tokenize")["message"]
    assert refusal(scripted_server, "/detokenize", tokens=[10**6])["param"] == "tokens"
    cut = refusal(scripted_server, "/tokenize", prompt="a", truncate_prompt_tokens=1)
    assert cut["param"] == "truncate_prompt_tokens"


def test_more_tokens_than_a_list_may_hold_are_refused(scripted_server):
    status, reply = scripted_server.post("/tokenize", prompt="\x01" * (2**20 + 1))
    assert (status, reply["error"]["code"]) == (413, "request_too_large")
