"""Left to itself, Triton gives up on a model's process that is paused for a second, and crashes."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from despina.protocol.catalogue import MANAGER, ListModels
from despina.protocol.tensors import encoder_name
from tests.support.direct import Direct
from tests.support.encoders import MINILM
from tests.support.pictures import noise
from tests.support.server import wait_for

#: Triton looks once a second, and the first look may find the flag set from before the pause.
PAUSE_SECONDS = 2.5

HOSTS = {
    "minilm_server": (
        encoder_name(MINILM),
        ("input_ids", "embedding"),
        lambda seed: np.full((1, 200), 2000 + seed, np.int32),
    ),
    "tiny_server": (
        "tiny_logits",
        ("input_ids", "logits"),
        lambda seed: np.full((1, 9), 7 + seed, np.int64),
    ),
    "vision_server": (
        "seeing_vision",
        ("tiles", "image_embeds"),
        lambda seed: np.asarray(noise(32, 32, seed))[None],
    ),
}


@pytest.mark.parametrize("fixture", HOSTS)
def test_a_paused_model_carries_on_and_gives_each_caller_its_own_answer(request, fixture):
    server, (name, (given, wanted), make) = request.getfixturevalue(fixture), HOSTS[fixture]

    def infer(seed):
        array = make(seed)
        tensor = InferInput(given, array.shape, np_to_triton_dtype(array.dtype))
        with InferenceServerClient(server.grpc_address) as client:
            return client.infer(name, [tensor.set_data_from_numpy(array)]).as_numpy(wanted).tolist()

    expected, stub = [infer(seed) for seed in range(4)], server.stub(name)
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(3) as threads:
        before = threads.submit(infer, 0)
        stub.suspend()
        try:
            during = [threads.submit(infer, seed) for seed in (1, 2)]
            time.sleep(PAUSE_SECONDS)
        finally:
            stub.resume()
        assert [*(each.result() for each in (before, *during)), infer(3)] == expected
    assert server.stub(name) == stub


def test_the_way_to_the_manager_outlives_a_pause_too(tiny_server):
    manager, stub = Direct(tiny_server, MANAGER), tiny_server.stub(MANAGER)
    with ThreadPoolExecutor() as threads:
        stub.suspend()
        try:
            during = threads.submit(manager.call, despina_call=ListModels().model_dump_json())
            time.sleep(PAUSE_SECONDS)
        finally:
            stub.resume()
        assert "tiny" in during.result()[0]["despina_events"][0]
    assert tiny_server.stub(MANAGER) == stub


def test_it_sets_one_byte_and_makes_the_memory_private_in_a_triton_that_is_not_ours(tmp_path):
    script = tmp_path / "stub.py"
    script.write_text("from despina.backend.stand_in import *; start_stand_in(); sys.stdin.read()")
    before = b"\xaa" * 32 + b"\1" + bytes(19) + b"\xaa" * 32
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        (region := Path(file.name)).write_bytes(before)
        region.chmod(0o644)
        command = [sys.executable, script, region.name, *"....", "32"]
        with subprocess.Popen(command, stdin=subprocess.PIPE):
            wait_for(lambda: region.read_bytes() != before)
        assert region.read_bytes() == before[:48] + b"\1" + before[49:]
        assert region.stat().st_mode & 0o777 == 0o600
