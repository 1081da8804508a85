from tests.support.gateway import ENDLESS, eventually


async def test_status_shows_the_real_load(narrow):
    idle = await narrow.get("/v1/status")
    assert (idle["node_id"], idle["healthy"], idle["loaded_models"]) == ("node-7", True, ["long"])
    assert idle["kv_usage"] == idle["batch_utilization"] == 0

    streams = [await narrow.stream(**ENDLESS) for _ in range(3)]
    await narrow.wait_for_status(queue_depth=3, num_running=2, batch_utilization=1)

    async def status_with_a_rate():
        status = await narrow.get("/v1/status")
        return status["tokens_per_second"] > 0 and status

    busy = await eventually(status_with_a_rate)
    assert 0 < busy["kv_usage"] == busy["kv_blocks_used"] / busy["kv_blocks_total"]
    assert not any(stream.closed for stream in streams)
