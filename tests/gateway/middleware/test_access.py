import logging

import pytest


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "despina_gateway")


async def test_every_reply_has_a_request_id_and_a_callers_own_is_kept(narrow):
    replies = [await narrow.post(), await narrow.post(stream=True), await narrow.post(n=-1)]
    assert len({reply.headers["X-Request-Id"] for reply in replies}) == 3

    for given, is_kept in (("job-17", True), ("two words", False), ("x" * 500, False)):
        reply = await narrow.post({"X-Request-Id": given})
        assert (reply.headers["X-Request-Id"] == given) == is_kept


async def test_the_access_log_has_a_line_a_request_but_no_text_or_session_id(gateway, caplog):
    async with gateway() as client:
        await client.wait_for_health()
        await client.text(prompt="hush", headers={"X-Request-Id": "job-17", "X-Session-Id": "hush"})
        await client.send("DELETE", "/v1/sessions/hush")
        await client.send("GET", "/forged%0Aline")

    lines = [record.message for record in caplog.records if record.name.endswith("access")]
    assert len(lines) == 3
    assert "POST /v1/completions 200" in lines[0] and lines[0].endswith("job-17")
    assert "hush" not in caplog.text and "\n" not in lines[2]


async def test_the_access_log_can_be_turned_off(gateway, caplog):
    async with gateway(disable_access_log=True) as client:
        await client.text()

    assert "/v1/completions" not in caplog.text


@pytest.mark.parametrize("asked", [True, False])
async def test_a_refusal_has_a_traceback_only_if_asked(gateway, caplog, asked):
    async with gateway(log_error_stack=asked) as client:
        await client.post(model="absent")

    ours = [each for each in caplog.records if each.name.startswith("despina")]
    assert any(record.exc_info for record in ours) == asked
