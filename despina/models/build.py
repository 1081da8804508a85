"""Writes a decoder's packed graph: any family, from any reader's tensors, at any quantisation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from despina.formats.manifest import GRAPH_FILE
from despina.models.decoder import Decoder
from despina.models.graph import Graph
from despina.models.quantization.calibration import Samples, collect_samples
from despina.models.readers.weights import Tensor, Weights
from despina.models.writer import DATA_FILE, GraphWriter
from despina.sources.settings import Quantization


def write_graph(
    decoder: Decoder,
    stored: Mapping[str, Tensor],
    origin: str,
    quantization: Quantization,
    folder: Path,
    data_file: str = DATA_FILE,
) -> None:
    """Writes model.onnx and its external data into `folder`. `origin` names the model."""
    tensors = decoder.naming.text_model(stored)

    @contextmanager
    def new_graph(folder: Path, samples: Samples | None = None) -> Iterator[Graph]:
        with Weights(tensors, origin) as weights, GraphWriter(folder, data_file) as writer:
            yield Graph(weights, writer, quantization != "none", samples)

    with TemporaryDirectory(dir=folder) as scratch:
        samples = None
        if quantization == "int4":
            with new_graph(Path(scratch)) as probe:
                columns = decoder.write_probe(probe)
            samples = collect_samples(Path(scratch, GRAPH_FILE), columns, decoder.context_length)
        with new_graph(folder, samples) as graph:
            decoder.write(graph)
