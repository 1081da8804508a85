import pytest

from despina.convert import SourceSettings, prepare
from despina.embedding.inputs import InputReader
from despina.embedding.pooling import ACTIVATIONS, pool
from despina.embedding.runner import PaddedRunner
from despina.formats.embedding import EncoderFormat
from despina.protocol.calls import Shaping
from despina.runners.stock.local import LocalGraph
from tests.support.encoders import MINILM, REFERENCE, tiny_encoder


@pytest.fixture(scope="module")
def minilm():
    folder = prepare(MINILM, SourceSettings()).encoder_folder
    form = EncoderFormat.read(folder)
    graph = LocalGraph(folder / "model.onnx", threads=1)
    return folder, form, PaddedRunner(graph, form.inputs, form.output, form.context_length, False)


@pytest.mark.parametrize("name", REFERENCE["variants"])
def test_files_saved_by_sentence_transformers_give_its_vector(minilm, tmp_path, name):
    folder, own, runner = minilm
    variant = REFERENCE["variants"][name]
    # The files are read beside the tiny graph, which is quick, and then applied to the real one.
    described = prepare(str(tiny_encoder(tmp_path, variant["files"])), SourceSettings())
    form = EncoderFormat.read(described.encoder_folder)
    form.width, form.context_length = own.width, own.context_length
    row = InputReader(folder, form).read(REFERENCE["cases"][1]["text"], Shaping(), "The text")
    vector = pool(runner.run([row])[0], form.pooling)
    vector = ACTIVATIONS[form.activation](vector) if form.normalize else vector
    assert vector[::16] == pytest.approx(variant["vector"], abs=1e-4)
