from tests.conftest import SMOLLM
from tests.support.server import Server

WEIGHT_BYTES = 135 * 10**6


def test_a_real_model_gives_its_memory_back_and_keeps_its_cache_on_disk(tmp_path):
    def complete():
        prompt = "The lighthouse keeper counted the ships. " * 8
        return server.post("/v1/completions", prompt=prompt, max_tokens=5, temperature=0)

    flags = ("--enable-sleep-mode", "--kv-offloading-size", 1, "--kv-offloading-dir", tmp_path)
    with Server(SMOLLM, *flags) as server:
        _, first = complete()
        awake = sum(process.memory_info().rss for process in server.processes)
        assert server.get("/is_sleeping") == (200, {"is_sleeping": False})
        assert server.post("/sleep?level=7")[0] == 400

        assert server.post("/sleep?level=2") == (200, {"is_sleeping": True})
        asleep = sum(process.memory_info().rss for process in server.processes)
        assert awake - asleep > WEIGHT_BYTES
        assert complete()[0] == 503
        assert server.is_healthy() and server.get("/v1/status")[1]["is_sleeping"]

        assert server.post("/wake_up") == (200, {"is_sleeping": False})
        _, second = complete()
        assert second["choices"] == first["choices"]
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 48

        server.post("/v1/completions", prompt="Saved at the stop. " * 20, max_tokens=1)
        num_entries = len(list(tmp_path.glob("*/*.kv")))
        assert server.stop() == 0
    assert len(list(tmp_path.glob("*/*.kv"))) > num_entries


def test_the_routes_are_off_by_default(tiny_server):
    assert tiny_server.post("/sleep")[0] == 404
