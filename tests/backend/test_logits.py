"""The logits model of a converted checkpoint, under the real Triton."""

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from despina.convert import SourceSettings, write_repository
from despina.supervisor.triton import Triton
from tests.support.families import CASES, COLUMNS, POSITIONS, TOKEN_IDS, recording, write_case
from tests.support.ports import triton_on_free_ports

MODEL = "qwen3_logits"
CONTEXT_LENGTH = 1200


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logits")
    config = CASES["qwen3"].config() | {"max_position_embeddings": CONTEXT_LENGTH}
    model = write_case(folder / "qwen3", "qwen3", config)
    write_repository(str(model), SourceSettings(quantization="none"), folder / "repository")
    server = Triton(folder / "repository", triton_on_free_ports())
    try:
        server.load(MODEL)
        server.opened_at_load = has_onnx_runtime(server)
        yield server
    finally:
        server.kill()


def has_onnx_runtime(server):
    processes = psutil.Process(server.child.process.pid).children(recursive=True)
    return any("onnxruntime" in region.path for each in processes for region in each.memory_maps())


@pytest.fixture(scope="module")
def logits(triton):
    with grpc.InferenceServerClient(triton.settings.grpc_address) as client:

        def logits(**tensors):
            inputs = []
            for name, values in tensors.items():
                values = np.array(values, np.int64)
                inputs.append(grpc.InferInput(name, values.shape, "INT64"))
                inputs[-1].set_data_from_numpy(values)
            return client.infer(MODEL, inputs).as_numpy("logits")

        yield logits


def test_the_logits_are_those_of_transformers(logits):
    length = len(TOKEN_IDS)
    answer = logits(
        input_ids=[TOKEN_IDS], attention_mask=[[1] * length], position_ids=[range(length)]
    )
    recorded = np.array(recording("qwen3")["forms"]["published"]["logits"])
    assert answer[0, POSITIONS][:, COLUMNS] == pytest.approx(recorded, abs=0.02)


def test_the_graph_is_opened_only_on_first_use(triton, logits):
    logits(input_ids=[[5]])
    assert not triton.opened_at_load
    assert has_onnx_runtime(triton)


def test_padding_on_either_side_changes_nothing(logits):
    (alone,) = logits(input_ids=[[5, 6, 7]])
    right, left, empty = logits(
        input_ids=[[5, 6, 7, -100, -100], [0, 0, 5, 6, 7], [0] * 5],
        attention_mask=[[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0] * 5],
        position_ids=[[0, 1, 2, 3, 4], [1, 1, 0, 1, 2], [0] * 5],
    )
    assert np.array_equal(right[:3], alone)
    assert np.array_equal(left[2:], alone)
    assert not right[3:].any() and not left[:2].any() and not empty.any()


@pytest.mark.parametrize("kept", [1, 700, 5000])
def test_only_the_last_positions_may_be_asked_for(logits, kept):
    ids = [(TOKEN_IDS * 25)[:CONTEXT_LENGTH]]
    last = logits(input_ids=ids, num_logits_to_keep=[kept])
    assert np.array_equal(last, logits(input_ids=ids)[:, -kept:])


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"input_ids": [[]]}, "from 1 to"),
        ({"input_ids": np.zeros((200, 1000))}, "from 1 to 131,072"),
        ({"input_ids": [[-1]]}, "input_ids must be from 0"),
        ({"input_ids": [[2**40]]}, "input_ids must be from 0"),
        ({"input_ids": [[5] * 1201]}, "maximum context length is 1,200"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "attention_mask must have the shape"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 2]]}, "only 0 and 1"),
        ({"input_ids": [[5, 6]], "position_ids": [[3, 4]]}, "position_ids must count"),
        ({"input_ids": [[5, 6]], "num_logits_to_keep": [-1]}, "num_logits_to_keep"),
    ],
)
def test_bad_input_is_explained_and_harms_nothing(logits, tensors, words):
    before = logits(input_ids=[[5, 6]])
    with pytest.raises(InferenceServerException, match=words) as refusal:
        logits(**tensors)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert np.array_equal(logits(input_ids=[[5, 6]]), before)
