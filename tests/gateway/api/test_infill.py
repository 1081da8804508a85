import pytest

from tests.support.wire import answer, frames, refusal

CODE = "one\n    two\n\n    three\nfour"
FROM_AN_EDITOR = {
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "id_slot": 0,
    "n_cmpl": 1,
    "t_max_prompt_ms": 500,
}


def infill(server, cue, **fields):
    """The reply, which must be the same in a stream."""
    request = {"input_prefix": "a", "input_suffix": cue, **fields}
    reply = answer(server, "/infill", **request)
    events = frames(server, "/infill", **request)
    assert "".join(event["content"] for event in events) == reply["content"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["stop_type"] == reply["stop_type"]
    return reply


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, CODE, "eos"),
        ({"stop": ["\n\n"]}, "one\n    two", "word"),
        ({"max_tokens": 1}, "one", "limit"),
        ({"n_predict": 0}, "", "limit"),
        ({"n_predict": -1} | FROM_AN_EDITOR, CODE, "eos"),
        ({"n_indent": 4}, "one\n    two\n\n    three\n", "limit"),
        ({"n_indent": 5}, "one\n", "limit"),
    ],
)
def test_a_reply_ends_where_the_editor_asks(scripted_server, fields, content, stop_type):
    reply = infill(scripted_server, "/code", **fields)
    assert (reply["content"], reply["stop_type"]) == (content, stop_type)


@pytest.mark.parametrize("fields", [{}, {"n_predict": -1}])
def test_a_reply_has_no_length_limit_unless_one_is_given(scripted_server, fields):
    reply = answer(
        scripted_server, "/infill", input_suffix="/forever", stop="tick tock" * 20, **fields
    )
    assert reply["stop_type"] == "word"


def test_a_slow_reply_ends_with_its_line(scripted_server):
    reply = answer(scripted_server, "/infill", input_suffix="/blanks", t_max_predict_ms=1)
    assert reply["content"].endswith("\n")
    assert reply["tokens_predicted"] < 1000


def test_the_prompt_is_counted_and_cached(scripted_server):
    request = {"input_extra": [{"text": "x" * 98}], "prompt": "bc", "input_suffix": "/hello"}
    infill(scripted_server, "/hello", **request)
    fields = ["content", "timings/cache_n", "timings/prompt_n", "nothing"]
    reply = answer(scripted_server, "/infill", input_prefix="a", response_fields=fields, **request)
    assert reply == {"content": "Hello there.", "timings/cache_n": 96, "timings/prompt_n": 11}


def test_a_suffix_makes_a_completion_fill_in_the_middle(scripted_server):
    def prompt(**fields):
        reply = answer(scripted_server, "/v1/completions", return_token_ids=True, **fields)
        token_ids = reply["choices"][0]["prompt_token_ids"]
        return answer(scripted_server, "/detokenize", tokens=token_ids)["prompt"]

    assert prompt(prompt="a", suffix="b") == "<fim_prefix>a<fim_suffix>b<fim_middle>"
    assert prompt(prompt="", suffix="b") == "<fim_prefix><fim_suffix>b<fim_middle>"
    assert prompt(prompt="a", suffix="") == "a"
    error = refusal(scripted_server, "/v1/completions", prompt="a", suffix="b", echo=True)
    assert error["param"] == "echo"


def test_a_model_without_the_tokens_says_so(tiny_server):
    for path, field in ("/infill", "input_suffix"), ("/v1/completions", "suffix"):
        error = refusal(tiny_server, path, prompt="a", **{field: "b"})
        assert "cannot fill in the middle" in error["message"]
        assert error["param"] == field
