"""The decoder as a drop-in for Triton's vLLM backend."""

import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.direct import Direct, Refused
from tests.support.server import wait_for

GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def tiny(tiny_server):
    return Direct(tiny_server, "tiny")


@pytest.fixture
def scripted(scripted_server):
    return Direct(scripted_server, "scripted")


def http_generate(server, route, **body):
    path = f"/v2/models/scripted/{route}"
    return server.request("POST", path, body, port=server.triton_http_port)


def test_without_streaming_there_is_one_response_and_it_starts_with_the_prompt(scripted):
    [reply] = scripted.call(text_input="/hello")
    assert reply["text_output"] == ["/helloHello there."]
    assert set(reply) == {"text_output", "statistics"}


def test_a_raw_prompt_stops_at_sixteen_tokens_and_the_tensor_overrides_that(tiny):
    [default] = tiny.call({"temperature": 0}, text_input="a", return_num_output_tokens=True)
    [given] = tiny.call(GREEDY, text_input="a", max_tokens=3, return_num_output_tokens=True)
    assert (default["num_output_tokens"], given["num_output_tokens"]) == ([16], [3])


def test_a_stream_adds_up_to_the_plain_reply_for_each_choice(tiny):
    options = {"temperature": 1, "seed": 5, "n": 2, "max_tokens": 12, "ignore_eos": True}
    asks = {"return_finish_reason": True, "return_num_output_tokens": True}
    stream = tiny.call(options, text_input="a", stream=True, **asks)
    [plain] = tiny.call(options, text_input="a", exclude_input_in_output=True)
    joined = ["".join(each["text_output"][choice] for each in stream) for choice in (0, 1)]
    assert joined == plain["text_output"]
    assert joined[0] != joined[1]
    assert sum(each["num_output_tokens"] for each in stream).tolist() == [12, 12]
    assert stream[0]["finish_reason"] == ["None", "None"]
    assert stream[-1]["finish_reason"] == ["length", "length"]
    assert ["statistics" in each for each in stream] == [False] * (len(stream) - 1) + [True]


def test_logprobs_have_vllms_shape(tiny):
    asks = {
        f"return_{name}": True for name in ("logprobs", "cumulative_logprob", "num_input_tokens")
    }
    [reply] = tiny.call({**GREEDY, "logprobs": 2}, input_ids=[5, 6, 7], **asks)
    positions = [list(each.values()) for each in json.loads(reply["logprobs"][0])]
    assert [[each["rank"] for each in position] for position in positions] == [[1, 2]] * 12
    assert set(positions[0][0]) == {"logprob", "rank", "decoded_token"}
    total = sum(position[0]["logprob"] for position in positions)
    assert reply["cumulative_logprob"][0] == pytest.approx(total, abs=1e-4)
    assert reply["num_input_tokens"] == [3]
    assert tiny.call(GREEDY, text_input="a", return_logprobs=True)[0]["logprobs"] == ["null"]


def test_options_may_be_triton_parameters_and_numbers_may_be_strings(tiny):
    expected = tiny.call(GREEDY, text_input="a")[0]["text_output"]
    as_strings = {"temperature": "0", "max_tokens": "12", "ignore_eos": "false"}
    assert tiny.call(as_strings, text_input="a")[0]["text_output"] == expected
    assert tiny.call(text_input="a", parameters=as_strings)[0]["text_output"] == expected


def test_generate_over_http(scripted_server):
    parameters = {"stream": False, "temperature": 0, "max_tokens": 3}
    status, body = http_generate(
        scripted_server, "generate", text_input="/forever", parameters=parameters
    )
    assert (status, body["text_output"]) == (200, "/forevertick tocktick")


def test_generate_stream_over_http(scripted_server):
    _, body = http_generate(scripted_server, "generate_stream", text_input="/hello", stream=True)
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: ")]
    assert len(chunks) > 1
    assert "".join(chunk["text_output"] for chunk in chunks) == "Hello there."


def test_a_bad_request_over_http_is_a_400(scripted_server):
    status, body = http_generate(scripted_server, "generate", text_input="a", parameters={"n": 0})
    assert status == 400
    assert body["error"].startswith("invalid_request: Invalid 'n'")


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"stream": True}, "exactly one of text_input"),
        ({"text_input": "a", "input_ids": [1]}, "exactly one of text_input"),
        ({"text_input": ""}, "prompt"),
        ({"text_input": b"\xff"}, "text_input is not valid UTF-8"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"input_ids": [10**9]}, "1000000000"),
        ({"input_ids": [1] * 5000}, "^context_length_exceeded: .*maximum context length is"),
        ({"messages": "{"}, "messages"),
        ({"messages": '[{"role": "pirate"}]'}, "messages.0.role"),
        ({"messages": '[{"role": "user", "content": "\\ud800"}]'}, "content"),
        ({"text_input": "a", "image": "aGk="}, "only text"),
        ({"text_input": "a", "max_tokens": -3}, "max_tokens"),
        ({"text_input": "a", "stream": True, "exclude_input_in_output": False}, "exclude_input"),
        ({"despina_call": "{}"}, "op"),
        *(
            ({"text_input": "a", "sampling_parameters": parameters}, named)
            for parameters, named in [
                ("[1]", "JSON object"),
                ("[" * 100_000, "nested"),
                ('{"temperature": NaN}', "temperature"),
                ('{"temperature": "nan"}', "temperature"),
                ('{"temprature": 1}', "Unknown field 'temprature'"),
                ('{"n": 1000000000}', "'n'"),
                ('{"best_of": 3}', "best_of"),
                ('{"stream": [1]}', "stream"),
                ('{"logprobs": 21}', "--max-logprobs"),
                ('{"logit_bias": {"99999": 1}}', "logit_bias"),
                ('{"stop_words_list": [[99999]]}', "stop_words_list"),
            ]
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_input_is_refused_by_name(tiny, tensors, named):
    with pytest.raises(Refused, match=named) as refusal:
        tiny.call(**tensors)
    assert not str(refusal.value).startswith("internal_error")


def test_a_grpc_cancel_stops_the_work_and_frees_the_blocks(tiny):
    before = tiny.status().totals.generation_tokens
    options = {"max_tokens": 2000, "n": 32, "ignore_eos": True}
    with tiny.open(options, text_input="a", stream=True) as responses:
        next(responses)
    wait_for(lambda: tiny.status().num_running == 0)
    assert tiny.status().num_used_blocks == 0
    assert tiny.status().totals.generation_tokens - before < 2000 * 32


def test_a_request_is_cancelled_by_its_id_unless_another_has_it_too(tiny):
    def num_open():
        return (status := tiny.status()).num_running + status.num_waiting

    options = {"max_tokens": 2000, "n": 64, "ignore_eos": True}
    endless = partial(tiny.open, options, text_input="a")
    with endless(request_id="b"), endless(request_id="b"), endless(request_id="a") as a:
        wait_for(lambda: num_open() == 3)
        for request_id, refusal in ("b", "2 open requests have the id"), ("", "needs the id"):
            with pytest.raises(Refused, match=refusal):
                tiny.call(request_id=request_id, cancel=True)
        for request_id in ("a", "a", "unknown"):
            tiny.call(request_id=request_id, cancel=True)
        with pytest.raises(Refused, match=r"^cancelled"):
            list(a)
        assert num_open() == 2
    wait_for(lambda: num_open() == 0)


def test_generate_takes_an_id_and_the_log_names_it_even_in_a_refusal(scripted_server):
    for request_id, options, ending in ("one", {}, "stop"), ("two", {"n": 0}, "invalid_request"):
        _, reply = http_generate(
            scripted_server, "generate", id=request_id, text_input="/hello", parameters=options
        )
        assert reply.get("id") == request_id if ending == "stop" else "'n'" in reply["error"]
        line = f"request={request_id} via=triton model=scripted version=1 outcome={ending} "
        wait_for(lambda line=line: scripted_server.log.count(line) == 1)


def run_example(server, *arguments):
    example = Path(__file__).parents[2] / "examples/grpc_client.py"
    flags = ["--url", server.grpc_address, "--model", "scripted"]
    return subprocess.check_output([sys.executable, example, *arguments, *flags], text=True)


def test_the_example(scripted_server, scripted):
    token_ids = scripted.generate([{"role": "user", "content": "/hello"}])["ids"]
    printed = run_example(scripted_server, "/hello", "--token-ids")
    assert printed == f"Hello there.\nToken ids: {' '.join(map(str, token_ids))}\n"
    printed = run_example(scripted_server, "/weather", "--tools")
    assert printed == '\nCall: weather({"city": "Oslo"})\n'
    assert run_example(scripted_server, "/forever", "--cancel-after", "1") == "tick\n"


def test_every_field_of_vllms_classes_is_taken_at_its_default(scripted):
    constraint = dict.fromkeys(
        [
            "regex",
            "choice",
            "grammar",
            "json_object",
            "whitespace_pattern",
            "structural_tag",
            "_backend",
        ]
    )
    constraint |= dict.fromkeys(
        [
            "disable_fallback",
            "disable_any_whitespace",
            "disable_additional_properties",
            "_backend_was_auto",
        ],
        False,
    )
    constraint["json"] = '{"const": 7}'
    options = {"detokenize": True, "spaces_between_special_tokens": True, "extra_args": None}
    reply = scripted.generate(
        "/hello", structured_outputs=json.dumps(constraint), output_kind=0, **options
    )
    assert reply["text"].strip() == "7"
    assert len(scripted.call({"output_kind": 2}, text_input="/hello", stream=True)) == 1
    for name, value in (("detokenize", False), ("extra_args", {"a": 1})):
        with pytest.raises(Refused, match=name):
            scripted.generate("/hello", **{name: value})


def test_logprobs_of_minus_one_are_the_whole_vocabulary(drafting_server, scripted):
    reply = Direct(drafting_server, "tiny").generate("a", logprobs=-1, max_tokens=1)
    [position] = json.loads(reply["logprobs"][0])
    assert sum(math.exp(each["logprob"]) for each in position.values()) == pytest.approx(
        1, abs=1e-4
    )
    with pytest.raises(Refused, match="--max-logprobs"):
        scripted.generate("a", logprobs=-1)
