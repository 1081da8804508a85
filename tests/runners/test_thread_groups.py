import os
from itertools import chain

import numpy as np
import psutil
import pytest
from onnx import helper

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.machine import parse_cpus
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.runners.paged.thread_groups import ThreadGroups
from despina.runners.session import open_packed_session
from despina.settings import DecoderSettings
from tests.kernels.operators import make_model
from tests.support.families import write_case
from tests.support.server import wait_for
from tests.support.topology import (
    FOUR_NODES,
    LAPTOP,
    TWO_SOCKETS,
    made_up_topology,
    take_each_cpu_for_a_core,
)


def place(root, machine, size, **settings):
    settings = DecoderSettings(tensor_parallel_size=size, **settings)
    return ThreadGroups(settings, made_up_topology(root, *machine))


@pytest.mark.parametrize(
    ("machine", "size", "threads", "groups"),
    [
        (TWO_SOCKETS, 1, 8, ["0-15"]),
        (TWO_SOCKETS, 2, 8, ["0-3,8-11", "4-7,12-15"]),
        (TWO_SOCKETS, 4, 8, ["0,1,8,9", "2,3,10,11", "4,5,12,13", "6,7,14,15"]),
        (FOUR_NODES, 4, 64, FOUR_NODES[0]),
        (FOUR_NODES, 2, 64, ["0-31", "32-63"]),
        (TWO_SOCKETS, 3, 8, ["0-3,8-11", "4,5,12,13", "6,7,14,15"]),
        (LAPTOP, 4, 6, ["0-1", "2-4", "5", "6-7"]),
    ],
)
def test_a_group_has_whole_nodes_or_whole_cores_of_one(tmp_path, machine, size, threads, groups):
    workers = place(tmp_path, machine, size)
    assert list(map(set, workers.cpus)) == list(map(parse_cpus, groups))
    assert workers.threads == threads


@pytest.mark.parametrize(
    ("machine", "size", "threads", "cores"),
    [
        (TWO_SOCKETS, 1, None, []),
        (TWO_SOCKETS, 2, 4, [[4, 12], [1, 9], [5, 13]]),
        (LAPTOP, 2, None, [[5], [2, 3], [6], [4], [7]]),
        (LAPTOP, 2, 8, [[5], [2, 3], [6], [4], [7], [0, 1], [5]]),
    ],
)
def test_the_groups_take_turns_to_give_a_worker_a_core(tmp_path, machine, size, threads, cores):
    assert place(tmp_path, machine, size, threads=threads).pinned_cores() == cores


@pytest.mark.parametrize(("size", "threads"), [(7, 7), (4, 3)])
def test_a_group_without_a_core_or_a_thread_is_refused(tmp_path, size, threads):
    with pytest.raises(SetupError, match="needs a core and a thread for each group"):
        place(tmp_path, LAPTOP, size, threads=threads)


@pytest.mark.parametrize(
    ("whole_experts", "owners"),
    [(False, "0011 01 01 01 0011 0011 0011"), (True, "0011 00 11 11 0000 1111 1111")],
)
def test_a_group_holds_its_part_of_each_matrix_or_whole_experts(tmp_path, whole_experts, owners):
    experts = {"num_experts": 3, "up.offset": 4, "down.offset": 10}
    nodes = [helper.make_node("", [], [], **each) for each in (experts, {"matrix.offset": 0})]
    workers = place(tmp_path, TWO_SOCKETS, 2, enable_expert_parallel=whole_experts)

    found = np.full(22, "?")
    for group, parts in enumerate(workers.divide_weights(make_model(nodes, {}, []).graph, 22)):
        for part in parts:
            found[part] = group

    assert "".join(found) == owners.replace(" ", "")


def test_onnx_runtimes_workers_are_pinned(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    model = make_model([helper.make_node("Abs", ["x"], ["y"])], {"x": np.float32([])}, ["y"])
    earlier = {thread.id for thread in psutil.Process().threads()}

    session = open_packed_session(model, tmp_path, 3, [[cpus[-1]], [cpus[0]]])

    workers = sorted({thread.id for thread in psutil.Process().threads()} - earlier)
    wait_for(lambda: list(map(os.sched_getaffinity, workers)) == [{cpus[-1]}, {cpus[0]}])
    del session


def load(checkpoint, quantization="int8", **settings):
    model = prepare(str(checkpoint), SourceSettings(quantization=quantization))
    return open_runner(model.folder, model.manifest, DecoderSettings(**settings))


def logits(runner):
    """Of two prompts, and then of a lone token whose context is long enough to be divided."""
    batch, ids = DirectBatch(runner), np.random.default_rng(0).integers(3, 99, 520).tolist()
    steps = [batch.run(each).logits for each in ([ids, ids[:9]], [[5]], [[6], [7]])]
    return list(chain(*steps))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("models") / "mixture", "granitemoehybrid")


@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "threads": 3},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "threads": 64},
    ],
)
def test_groups_give_the_same_bits_as_one_thread(mixture, settings, monkeypatch):
    take_each_cpu_for_a_core(monkeypatch)
    allowed = os.sched_getaffinity(0)
    expected = logits(load(mixture, threads=1))
    np.testing.assert_array_equal(logits(load(mixture, **{"threads": 2} | settings)), expected)
    assert os.sched_getaffinity(0) == allowed


def test_a_model_with_nothing_to_place_is_refused(tiny_model, mixture, monkeypatch):
    take_each_cpu_for_a_core(monkeypatch)
    divided = {"tensor_parallel_size": 2, "threads": 2}
    with pytest.raises(SetupError, match="this model's are floats"):
        load(tiny_model, "none", **divided)
    with pytest.raises(SetupError, match="needs a mixture of experts"):
        load(tiny_model, enable_expert_parallel=True, **divided)
    with pytest.raises(SetupError, match="of 2 or more"):
        load(mixture, enable_expert_parallel=True)
    with pytest.raises(SetupError, match="need the paged runner"):
        load(tiny_model, runner="bls", **divided)
