import math

import pytest
from safetensors import deserialize

from despina.convert import SourceSettings, prepare
from despina.runners.census import count_parameters
from despina.runners.stored import read_graph
from tests.support.families import write_case


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("smollm2", "none"),
        ("smollm2", "int8"),
        ("granitemoe", "int8"),
        ("gpt_oss", "none"),
        ("qwen3", "int4"),
    ],
)
def test_the_count_is_the_checkpoints(tmp_path, name, quantization):
    folder = write_case(tmp_path / name, name)
    tensors = deserialize((folder / "model.safetensors").read_bytes())
    expected = sum(math.prod(tensor["shape"]) for _, tensor in tensors)
    model = prepare(str(folder), SourceSettings(quantization=quantization))

    graph = read_graph(model.manifest.graph_path(model.folder)).graph

    assert count_parameters(graph) == pytest.approx(expected, rel=0.005)
