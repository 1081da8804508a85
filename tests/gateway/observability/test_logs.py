import asyncio
import logging

import pytest

from tests.support.gateway import eventually


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "despina_gateway")
    return caplog


async def test_prompts_are_logged_when_asked_escaped_and_cut(gateway, log):
    async with gateway(enable_log_requests=True, max_log_len=9) as client:
        await client.text(prompt="one\ntwo three four")

    assert r"prompt: 'one\ntwo t'" in log.text
    assert "output" not in log.text


async def test_replies_are_logged_when_asked_but_not_their_prompts(gateway, log):
    async with gateway(enable_log_outputs=True, enable_log_deltas=True) as client:
        text = await client.text(prompt="hush", max_tokens=3)

    assert f"output of choice 0 (done): {text!r}" in log.text
    assert log.text.count("delta of choice 0") == 3
    assert "hush" not in log.text


async def test_a_working_model_gets_a_summary_line(gateway, log):
    async with gateway(log_stats_interval=0.05) as client:

        async def has_a_line():
            await client.text()
            return "tokens/s" in log.text

        await eventually(has_a_line)

    assert "long: prompt " in log.text and " waiting, KV pool " in log.text


async def test_a_prompt_that_is_under_way_shows_its_rate(gateway, log):
    async with gateway(log_stats_interval=0.05) as client:
        reply = asyncio.create_task(client.text(prompt="r" * 30_000))

        async def has_lines():
            return log.text.count("generation 0.0 tokens/s, 1 running") >= 3

        await eventually(has_lines)
        reply.cancel()

    assert "prompt 0.0 tokens/s, generation 0.0 tokens/s, 1 running" not in log.text
