from itertools import pairwise

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.kv_cache.spec import Recurrent
from despina.protocol.step import NO_BLOCK, Span, StepPlan
from despina.runners.paged import PagedRunner
from despina.runners.paged.layers import EMBEDDING, Layers
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings
from tests.support.families import TOKEN_IDS, write_case

SETTINGS = DecoderSettings(threads=1, kv_cache_memory_bytes=2**22)
#: Between them, they begin and end a layer in every way that a family does.
NAMES = ["gpt2", "olmo3", "gemma4_text-e", "gpt_oss", "qwen3_next", "lfm3", "nemotron_h-moe"]


def graph_of(folder, name, quantization="int8"):
    model = prepare(str(write_case(folder, name)), SourceSettings(quantization=quantization))
    return model.manifest.graph_path(model.folder)


def logits_of(runners):
    rows = {}
    for runner in runners:
        specs = [spec for spec, _ in runner.kv.layout.groups]
        states = [NO_BLOCK, 0, *[NO_BLOCK] * 39, 0]
        tables = [states if spec == Recurrent() else [0, 1, 2] for spec in specs]
        rows |= runner.compute(StepPlan([Span(TOKEN_IDS[:40], 0, tables, 3)], True), rows)
    return rows["logits"]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("name", NAMES)
def test_a_graph_in_parts_gives_the_bits_of_the_whole(tmp_path, name, quantization):
    graph = graph_of(tmp_path, name, quantization)
    layers = Layers(read_graph(graph).graph)
    bounds = [EMBEDDING, *layers.cuts(), layers.count, layers.count + 1]
    parts = [PagedRunner(graph, SETTINGS, 512, layers=range(*pair)) for pair in pairwise(bounds)]
    whole = PagedRunner(graph, SETTINGS, 512)
    assert len(parts) > 2
    np.testing.assert_array_equal(logits_of(parts), logits_of([whole]))


def test_a_part_has_only_its_own_weights_and_state(tmp_path):
    graph = graph_of(tmp_path, "qwen3_moe")
    model = read_graph(graph)
    Layers(model.graph).keep(range(1, 2))
    large = [tensor.name for tensor in model.graph.initializer if tensor.external_data]
    assert large and all(".layers.1." in name for name in large)
    part, whole = (PagedRunner(graph, SETTINGS, 512, layers=each) for each in (range(1, 2), None))
    assert 2 * part.kv.layout.block_bytes == whole.kv.layout.block_bytes
