import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.kernels import schema
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.runners.paged import runner as paged
from despina.runners.paged.shared_kv import skip_shared_layers
from despina.runners.paged.wiring import narrowed_tensors
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings
from tests.support.families import TOKEN_IDS, write_case


def convert(folder, quantization):
    checkpoint = write_case(folder, "gemma4_text-e")
    return prepare(str(checkpoint), SourceSettings(quantization=quantization))


def test_only_the_layers_with_kv_of_their_own_see_every_token(tmp_path):
    model = convert(tmp_path, "int8")
    graph = read_graph(model.manifest.graph_path(model.folder)).graph
    skip_shared_layers(graph)
    outputs = [node.output[0] for node in graph.node if node.op_type == schema.PAGED_ATTENTION]
    assert [name in narrowed_tensors(graph) for name in outputs] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_skipping_changes_no_bit(tmp_path, monkeypatch, quantization):
    model = convert(tmp_path, quantization)

    def logits():
        batch = DirectBatch(open_runner(model.folder, model.manifest, DecoderSettings(threads=2)))
        steps = [([30, 5], 0), ([1, 40, 2], 1), ([7, 1, 25], 3), ([4, 0, 9], None)]
        return np.concatenate(
            [batch.run([TOKEN_IDS[:n] for n in sizes], rows).logits for sizes, rows in steps]
        )

    skipping = logits()
    monkeypatch.setattr(paged, "skip_shared_layers", lambda _: None)
    np.testing.assert_array_equal(skipping, logits())
