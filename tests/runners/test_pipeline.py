"""Decoders in this process, with their later stages in a real Triton."""

import socket
import threading
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from despina.convert import SourceSettings, link_model, prepare
from despina.convert.templates import write_model
from despina.errors import ErrorCode, RequestError, SetupError
from despina.protocol.calls import Sleep, WakeUp
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.runners.pipeline.host import StageHost
from despina.runners.pipeline.placement import Placement
from despina.runners.pipeline.runner import divide_layers
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings
from despina.supervisor.triton import Triton
from tests.serving.test_every_kind_of_layer import REQUESTS, STEM, TASKS, start, token_ids
from tests.support.families import write_case
from tests.support.in_process import InProcess
from tests.support.ports import free_ports, triton_on_free_ports
from tests.support.server import PATIENCE, wait_for
from tests.support.tiny import tiny_checkpoint

ADAPTERS = {"tuned": str(Path(__file__).parents[1] / "data/adapters/everywhere")}
#: The number of stages, and the settings that all of them share.
PIPELINES = {
    "tiny": (2, {"lora_modules": ADAPTERS}),
    "granitemoe": (2, {"kv_cache_dtype": "int8"}),
    "lfm3": (3, {}),
}


class FirstStage(InProcess):
    def __init__(self, folder, **settings):
        self.model = open_model(folder, DecoderSettings(threads=1, **settings))
        self.service = DecoderService(self.model)


def placement(folder, **fields):
    usual = {"stage": 0, "num_stages": 2, "memory_bytes": 1, "load_seconds": PATIENCE}
    addresses = {"master": ("127.0.0.1", free_ports(1)[0]), "grpc": ("127.0.0.1", 1)}
    return Placement(model_folder=folder, secret="shared", **usual | addresses | fields)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    """For each name, a decoder whose pool is cramped, and one with no stages to compare it with."""
    root, triton_settings, opened = tmp_path_factory.mktemp("pipelines"), triton_on_free_ports(), {}
    with ExitStack() as cleanup:
        for name, (num_stages, shared) in PIPELINES.items():
            write = tiny_checkpoint if name == "tiny" else lambda path: write_case(path, path.name)
            checkpoint = write(root / name)
            whole = cleanup.enter_context(
                InProcess(checkpoint, spec_method="none", **shared, **TASKS)
            )
            settings = DecoderSettings(threads=1, **shared)
            prepared = prepare(str(checkpoint), SourceSettings(quantization="int8"))
            folder = link_model(prepared, root / "decoders", name, settings).folder
            grpc = ("127.0.0.1", triton_settings.triton_grpc_port)
            first = placement(folder, num_stages=num_stages, grpc=grpc)
            first.write(folder)
            for stage in range(1, num_stages):
                later = write_model(
                    root / f"stages/{name}{stage}", "stage", settings.as_parameters()
                )
                first.model_copy(update={"stage": stage}).write(later)
            opened[name] = SimpleNamespace(whole=whole, folder=folder)

        names = [path.name for path in (root / "stages").iterdir()]
        triton = Triton(root / "stages", triton_settings, names)
        cleanup.callback(triton.kill)
        for name, each in opened.items():
            kv_cache = each.whole.model.engine.kv_cache
            cramped = {
                "kv_cache_memory_bytes": kv_cache.pins.num_bytes + kv_cache.peak_bytes(200),
                "max_num_batched_tokens": 23,
                "spec_tokens": 8,
                "enable_sleep_mode": True,
            }
            decoder = FirstStage(each.folder, **PIPELINES[name][1], **cramped, **TASKS)
            each.staged, each.triton = cleanup.enter_context(decoder), triton
        yield opened


@pytest.mark.parametrize("name", PIPELINES)
def test_an_answer_has_the_bits_of_one_process(pipelines, name):
    whole, staged = pipelines[name].whole, pipelines[name].staged
    assert len(staged.model.description.stage_layers) == PIPELINES[name][0]
    assert staged.model.description.batch_invariant
    alone = [start(whole, each, cache_salt=str(each)).result()[0] for each in REQUESTS]

    # Every seventh token of the reference is wrong.
    reference = [id + (at % 7 == 6) for at, id in enumerate(token_ids(alone[0]))]
    drafted, statistics = start(staged, REQUESTS[0], sp_advice_prompt_token_ids=reference).result()
    assert drafted == alone[0]
    assert statistics.drafts_offered > statistics.drafts_accepted > 0

    crowd = [start(staged, request) for request in 2 * REQUESTS]
    assert [each.result()[0] for each in crowd] == 2 * alone
    status = staged.status()
    assert status.totals.preemptions and status.totals.prefix_cache_hits
    assert status.num_used_blocks == 0


def test_an_adapter_changes_every_stage_and_outlives_sleep(pipelines):
    whole, staged = pipelines["tiny"].whole, pipelines["tiny"].staged
    tuned = whole.generate(STEM, adapter_name="tuned")[0]
    assert staged.generate(STEM, adapter_name="tuned")[0] == tuned != whole.generate(STEM)[0]
    assert staged.ask(Sleep()).is_sleeping
    staged.ask(WakeUp())
    answer, statistics = staged.generate(STEM, adapter_name="tuned")
    assert (answer, statistics.cached_tokens) == (tuned, 0)


def test_hidden_states_are_those_of_one_process(pipelines):
    """It takes the pools, so this pipeline's engine is of no use afterwards."""
    whole, staged = (
        DirectBatch(decoder.model.runner).run([STEM[:20]], 2, wants_hidden_states=True)
        for decoder in (pipelines["tiny"].whole, pipelines["tiny"].staged)
    )
    assert staged.hidden_states.shape[0] == 2
    np.testing.assert_array_equal(staged.hidden_states, whole.hidden_states)


def test_a_chunk_that_never_reaches_a_stage_is_not_taken_as_computed(pipelines, monkeypatch):
    def fail_once(rows):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr("despina.runners.pipeline.remote.save", fail_once)
    with pytest.raises(RequestError, match=r"Stage 1 at .* was lost: MemoryError"):
        pipelines["granitemoe"].staged.generate(STEM, cache_salt="new")


def test_a_frozen_stage_fails_the_open_requests_and_the_decoders_health(pipelines):
    staged, triton = pipelines["lfm3"].staged, pipelines["lfm3"].triton
    server = psutil.Process(triton.child.process.pid)
    stubs = server.children(recursive=True)
    [stub] = (each for each in stubs if any("/lfm32/" in word for word in each.cmdline()))
    server.suspend(), stub.suspend()
    try:
        with pytest.raises(RequestError, match=r"Stage 2 at .* silent for 5 seconds") as failure:
            staged.generate(STEM)
    finally:
        stub.resume(), server.resume()
    assert failure.value.code is ErrorCode.UNAVAILABLE
    assert not staged.status().healthy
    with pytest.raises(RequestError, match="was lost"):
        staged.generate(STEM)


def open_first_stage(checkpoint, tmp_path, settings=None, **fields):
    model = link_model(
        prepare(str(checkpoint), SourceSettings()), tmp_path, "tiny", DecoderSettings()
    )
    placement(model.folder, **fields).write(model.folder)
    return open_runner(model.folder, model.manifest, DecoderSettings(**settings or {}))


def test_a_caller_that_is_no_stage_is_passed_over_and_the_missing_one_named(tiny_model, tmp_path):
    master, replies = ("127.0.0.1", free_ports(1)[0]), []

    def connect():
        link = socket.socket()
        return link if link.connect_ex(master) == 0 else link.close()

    def browse():
        with wait_for(connect) as link:
            link.sendall(b"GET / HTTP/1.1\r\n\r\n")
            replies.append(link.makefile("rb").readlines()[1:])  # After the challenge.

    threading.Thread(target=browse, daemon=True).start()
    with pytest.raises(SetupError, match=f"Stage 1 has not joined at 127.0.0.1:{master[1]}"):
        open_first_stage(tiny_model, tmp_path, master=master, load_seconds=0.5)
    assert wait_for(lambda: replies) == [[]]


def test_a_stage_and_a_decoder_with_different_secrets_refuse_each_other(
    tiny_model, tmp_path, caplog
):
    master, settings = ("127.0.0.1", free_ports(1)[0]), DecoderSettings(threads=1)
    prepared = prepare(str(tiny_model), SourceSettings())
    folder = link_model(prepared, tmp_path / "later", "tiny", settings).folder
    stranger = placement(folder, stage=1, master=master).model_copy(update={"secret": "other"})
    with closing(StageHost(settings, stranger, "tiny_stage1")) as stage:
        with pytest.raises(SetupError, match="Stage 1 has not joined"):
            open_first_stage(tiny_model, tmp_path, master=master, load_seconds=2)
        assert "another --pipeline-secret" in wait_for(lambda: stage.report().refusal, timeout=10)
    assert "127.0.0.1 is refused: it has another --pipeline-secret" in caplog.text


def test_what_cannot_be_divided_is_refused(tiny_model, tmp_path):
    with pytest.raises(SetupError, match="at most 2 stages"):
        open_first_stage(tiny_model, tmp_path, num_stages=3)
    with pytest.raises(SetupError, match="needs the paged runner"):
        open_first_stage(tiny_model, tmp_path, {"runner": "stock"})


@pytest.mark.parametrize(
    ("memories", "head", "cuts", "lengths"),
    [
        ([8, 8], 0, range(1, 12), [6, 6]),
        ([8, 8], 40, range(1, 12), [4, 8]),
        ([4, 16, 4], 0, range(1, 12), [2, 8, 2]),
        ([1000, 1, 1], 0, range(1, 12), [10, 1, 1]),
        ([1, 1, 1000], 40, range(1, 12), [1, 1, 10]),
        ([8, 8], 0, [1, 2], [2, 10]),
    ],
)
def test_layers_are_divided_by_memory(memories, head, cuts, lengths):
    sizes = Counter(dict.fromkeys(range(12), 10) | {12: head})
    layers = SimpleNamespace(count=12, weight_bytes=lambda: sizes, cuts=lambda: list(cuts))
    assert list(map(len, divide_layers(layers, memories))) == lengths
