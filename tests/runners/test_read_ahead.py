"""A mixture in less memory than it takes. scripts/benchmark/beyond_memory.py sets a real limit."""

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.machine import PROGRAMS_BYTES
from despina.runners.paged import read_ahead
from despina.runners.stored import evictable_bytes, read_graph, weights_bytes
from despina.settings import DecoderSettings
from despina.supervisor.deployment import ModelSpec
from despina.supervisor.manager.budget import MemoryBudget
from despina.supervisor.manager.preparation import examine
from despina.supervisor.settings import Scaling
from tests.support.families import TOKEN_IDS, write_case
from tests.support.forward import Forward


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Gives a model, and a function that holds the memory to all but a share of its experts."""

    def convert(quantization):
        checkpoint = write_case(tmp_path, "granitemoe")
        model = prepare(str(checkpoint), SourceSettings(quantization=quantization))
        graph = model.manifest.graph_path(model.folder)

        def take_away(share):
            missing = int(share * evictable_bytes(read_graph(graph).graph))
            memory = PROGRAMS_BYTES + weights_bytes(graph) - missing
            monkeypatch.setattr(read_ahead, "memory_limit", lambda: memory)
            return memory

        return model, take_away

    return convert


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("length", [1, 20], ids=["some experts", "nearly all"])
def test_it_says_what_to_expect_and_gives_the_same_bits(convert, quantization, length, caplog):
    model, take_away = convert(quantization)
    take_away(0)
    expected = Forward(model).run(TOKEN_IDS[:length]).logits
    assert "from disk" not in caplog.text
    take_away(0.9)
    np.testing.assert_array_equal(Forward(model).run(TOKEN_IDS[:length]).logits, expected)
    assert "read from disk as they are chosen. Expect about" in caplog.text


def test_tensor_parallelism_would_copy_the_experts_and_is_refused(convert):
    model, take_away = convert("int8")
    take_away(0.9)
    graph = read_graph(model.manifest.graph_path(model.folder)).graph
    with pytest.raises(SetupError, match="--tensor-parallel-size copies the weights"):
        read_ahead.plan_read_ahead(graph, is_copied=True)


@pytest.mark.parametrize(("missing", "is_refused"), [(0.9, False), (1.1, True)])
def test_the_manager_refuses_only_what_the_experts_cannot_make_up(convert, missing, is_refused):
    model, take_away = convert("int8")
    budget = MemoryBudget(take_away(missing))
    spec = ModelSpec("mixture", str(model.repository), SourceSettings(), DecoderSettings())
    profile = examine(spec, Scaling(), budget)
    footprint = budget.grant(profile, DecoderSettings(), num_ranks=1).footprint
    assert bool(budget.shortage(footprint)) == is_refused
