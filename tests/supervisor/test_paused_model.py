"""Triton gives up on a model's process that is paused for a second, and then hands each of its
answers to the request that follows."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from despina.protocol.tensors import encoder_name
from tests.support.encoders import MINILM
from tests.support.server import Server, wait_for


def test_a_paused_encoder_never_answers_with_another_texts_vector():
    name = encoder_name(MINILM)
    with Server(MINILM, "--threads", 1) as server, ThreadPoolExecutor() as threads:

        def vector(text):
            with suppress(OSError):
                body, port = {"text_input": text}, server.triton_http_port
                status, reply = server.request("POST", f"/v2/models/{name}/generate", body, port)
                return reply["embedding"] if status == 200 else None

        expected, encoder = vector("second"), server.stub(name)
        assert expected
        idle_seconds = encoder.cpu_times().user
        first = threads.submit(vector, "word " * 500)
        while encoder.cpu_times().user == idle_seconds and not first.done():
            pass  # No sleep, so that the pause falls within the run.
        encoder.suspend()
        try:
            first.result()
        finally:
            with suppress(psutil.NoSuchProcess):
                encoder.resume()
        assert wait_for(lambda: vector("second")) == expected
