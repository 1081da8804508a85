"""HTTP, gRPC and `LLM` take the same options, and give the same bits."""

import json

import numpy as np
import pytest

from despina import LLM, RequestError
from despina.protocol.options import GenerationOptions
from tests.support.direct import Direct, Refused

CHAT = [{"role": "user", "content": "Hello"}]
USUAL = {"max_tokens": 10, "temperature": 1.5, "seed": 7, "logprobs": True, "top_logprobs": 2}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}]
BIASED = {"logit_bias": {"70": 8, "71": 8}}
REPETITIVE = {"allowed_token_ids": [70, 71, 72, 73]}
STOPPED = BIASED | {"stop_token_ids": [70]}

#: Each row has some options, and others whose reply those must change.
CHANGING = [
    *(
        (each, {})
        for each in (
            {"seed": 8},
            {"max_completion_tokens": 3},
            {"n": 3, "best_of": 3},
            {"temperature": 0},
            {"top_k": 2},
            {"top_p": 0.1},
            {"min_p": 0.95},
            {"top_p_decay": 0.1, "top_p_min": 0.05, "top_p_reset_ids": [70]},
            {"num_beams": 2, "length_penalty": 2, "temperature": 0},
            {"use_beam_search": True, "n": 2, "temperature": 0},
            BIASED,
            {"allowed_token_ids": [70, 71, 72]},
            {"top_logprobs": 4},
            {"structured_outputs": {"regex": "[0-9]{4}"}},
            {"guided_choice": ["yes", "no"]},
            {"response_format": {"type": "json_object"}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"grammar": 'root ::= "a" | "b"'},
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {"truncate_prompt_tokens": 4},
            {"add_generation_prompt": False},
            {"continue_final_message": True, "add_generation_prompt": False},
        )
    ),
    ({"repetition_penalty": 50, "repeat_last_n": 4}, BIASED),
    ({"frequency_penalty": 2, "presence_penalty": 2}, BIASED),
    ({"no_repeat_ngram_size": 2}, REPETITIVE),
    ({"dry_multiplier": 9, "dry_base": 2, "dry_allowed_length": 1}, REPETITIVE),
    ({"stop_token_ids": [70]}, BIASED),
    ({"stop_words_list": [[70], [71]]}, BIASED),
    ({"min_tokens": 6}, STOPPED),
    ({"include_stop_str_in_output": True}, STOPPED),
    ({"stop": "b"}, {"guided_regex": "abc"}),
    ({"bad_words": ["C", "D"]}, BIASED),
]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, threads=1) as llm:
        yield llm


def over_http(server, options):
    status, reply = server.post("/v1/chat/completions", messages=CHAT, **options)
    if status != 200:
        raise Refused(reply["error"]["message"])
    return [
        (
            choice["message"]["content"] or "",
            choice["finish_reason"],
            [
                sorted({each["logprob"] for each in [token, *token["top_logprobs"]]})
                for token in choice["logprobs"]["content"]
            ],
        )
        for choice in reply["choices"]
    ]


def over_grpc(server, options):
    asked = {"return_finish_reason": True, "return_logprobs": True}
    [reply] = Direct(server, "tiny").call(options, messages=json.dumps(CHAT), **asked)
    logprobs = [
        [sorted({each["logprob"] for each in token.values()}) for token in json.loads(choice)]
        for choice in reply["logprobs"]
    ]
    return list(zip(reply["text_output"], reply["finish_reason"], logprobs, strict=True))


def in_python(llm, options):
    return [joined([output]) for output in llm.chat(CHAT, **options)[0].outputs]


def streamed_in_python(llm, options):
    pieces = list(llm.stream(CHAT, **options))
    indices = sorted({piece.index for piece in pieces})
    return [joined([piece for piece in pieces if piece.index == index]) for index in indices]


def joined(pieces):
    tokens = [token for piece in pieces for token in piece.logprobs or []]
    logprobs = [sorted({each.logprob for each in token.values()}) for token in tokens]
    return "".join(piece.text for piece in pieces), pieces[-1].finish_reason, logprobs


@pytest.mark.parametrize(("change", "base"), CHANGING, ids=lambda each: ",".join(each))
def test_an_option_has_the_same_effect(tiny_server, llm, change, base):
    options = USUAL | base | change
    expected = over_http(tiny_server, options)
    assert over_grpc(tiny_server, options) == expected
    assert in_python(llm, options) == expected
    assert streamed_in_python(llm, options) == expected
    assert in_python(llm, USUAL | base) != expected


def test_every_option_is_taken_at_its_default(tiny_server, llm):
    options = GenerationOptions().model_dump(mode="json") | USUAL
    assert (
        over_grpc(tiny_server, options)
        == in_python(llm, options)
        == over_http(tiny_server, options)
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"frequency_penality": 1}, "frequency_penality"),
        ({"mirostat": 2}, "mirostat"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": False}, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "response_format"),
        ({"lora_name": "absent"}, "absent"),
    ],
)
def test_a_bad_option_is_refused_by_name(tiny_server, llm, options, named):
    ways = {over_http: tiny_server, over_grpc: tiny_server, in_python: llm, streamed_in_python: llm}
    for ask, model in ways.items():
        with pytest.raises((Refused, RequestError), match=named):
            ask(model, USUAL | options)


def test_tensors_are_the_same_in_python(tiny_server, llm):
    names = ("logits", "hidden_states", "all_probs", "softmax_probs")
    options = {f"return_{name}": True for name in (*names, "cum_log_probs")}
    options |= {"max_tokens": 4, "seed": 7, "temperature": 1, "calculate_loss": 2}
    served = Direct(tiny_server, "tiny").generate("Hello", **options)
    [result] = llm.generate("Hello", **options)
    for name in names:
        np.testing.assert_array_equal(np.float32(getattr(result.outputs[0], name)), served[name])
    assert np.float32(result.outputs[0].cumulative_logprob) == served["cumulative_logprob"][0]
    np.testing.assert_array_equal(np.float32(result.loss), served["loss"])
