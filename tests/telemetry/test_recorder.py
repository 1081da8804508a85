"""What a decoder logs and counts, however a request ends."""

import logging
import shlex

import pytest
from prometheus_client.parser import text_string_to_metric_families

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest, Origin
from despina.telemetry.metrics import metrics_of, render
from despina.telemetry.record import Record
from tests.support.in_process import InProcess, Pending


def samples(decoder):
    text = render(metrics_of("tiny", "0", decoder.status())).decode()
    return {
        (
            sample.name,
            *(v for k, v in sample.labels.items() if k in ("le", "code", "finished_reason")),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_every_ending_gets_one_line_and_one_count(tiny_model, caplog):
    caplog.set_level(logging.INFO, "despina.telemetry")
    endless = {"max_tokens": 2000, "n": 32}
    with InProcess(tiny_model, max_queue_depth=1) as decoder:
        decoder.generate([5, 6, 7], max_tokens=10, n=2)
        for prompt, options in ([10**6], {}), ([5], {"timeout_ms": 1, **endless}):
            with pytest.raises(RequestError):
                decoder.generate(prompt, **options)
        cancelled = decoder.start([5], **endless)
        with pytest.raises(RequestError, match="already has 1"):
            decoder.generate([5])
        decoder.service.cancel_all(cancelled)
        with pytest.raises(RequestError):
            cancelled.result()
        counted = samples(decoder)

    lines = [dict(word.split("=") for word in shlex.split(line)) for line in caplog.messages]
    outcomes = ["length", "invalid_request", "timeout", "queue_full", "cancelled"]
    assert [line["outcome"] for line in lines] == outcomes
    assert (lines[0]["prompt_tokens"], lines[0]["output_tokens"]) == ("3", "20")
    expected = {
        ("vllm:request_success_total", "length"): 2,
        ("vllm:request_success_total", "abort"): 1,
        **{("despina:request_failure_total", code): 1 for code in outcomes[1:4]},
        ("vllm:e2e_request_latency_seconds_count",): 1,
        ("vllm:request_generation_tokens_sum",): 20,
        ("vllm:request_generation_tokens_bucket", "10.0"): 0,
        ("vllm:request_generation_tokens_bucket", "20.0"): 1,
        ("vllm:request_generation_tokens_bucket", "+Inf"): 1,
    }
    assert {key: counted[key] for key in expected} == expected


def test_a_wait_for_the_model_shows_in_the_line_and_in_the_latencies(tiny_model, caplog):
    caplog.set_level(logging.INFO, "despina.telemetry")
    origin = Origin(via="gateway", request_id="job-7", loading_ms=18_000)
    with InProcess(tiny_model) as decoder:
        request = GenerationRequest(prompt="hush", options={"logprobs": 0}, origin=origin)
        decoder.service.generate(pending := Pending(), "", request)
        pending.result()
        counted = samples(decoder)

    [line] = caplog.messages
    assert line.startswith("request=job-7 via=gateway model=tiny version=1 outcome=length ")
    assert " loading_ms=18000 " in line and "hush" not in line
    assert counted["despina:request_loading_time_seconds_sum",] == 18
    assert counted["vllm:time_to_first_token_seconds_sum",] > 18
    assert counted["vllm:e2e_request_latency_seconds_sum",] > 18


@pytest.mark.parametrize("given", ["", "a outcome=stop", "a\nrequest=b", '\x1b[2J"é', "x" * 999])
def test_a_callers_id_stays_one_field(given):
    line = Record(Origin(request_id=given)).line("tiny", "1")
    assert line.isascii() and line.isprintable() and len(line) < 300
    assert shlex.split(line)[1] == "via=python"
