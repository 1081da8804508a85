"""From a safetensors checkpoint to the packed graph, one tensor at a time."""

from pathlib import Path
from tempfile import TemporaryDirectory

from despina.formats.manifest import GRAPH_FILE
from despina.models.architecture import Architecture
from despina.models.graph import Transformer
from despina.models.quantization.calibration import Samples, collect_samples
from despina.models.readers.safetensors import Weights
from despina.models.writer import GraphWriter
from despina.sources.settings import Quantization
from despina.sources.source import Source


def write_graph(
    source: Source, architecture: Architecture, quantization: Quantization, folder: Path
) -> None:
    """Writes model.onnx and its external data into `folder`."""
    with TemporaryDirectory(dir=folder) as scratch:
        is_int4 = quantization == "int4"
        samples = _calibrate(source, architecture, Path(scratch)) if is_int4 else None
        with Weights(source, architecture.family.layout) as weights, GraphWriter(folder) as writer:
            Transformer(architecture, weights, writer, quantization != "none", samples).build()


def _calibrate(source: Source, architecture: Architecture, folder: Path) -> Samples:
    with Weights(source, architecture.family.layout) as weights, GraphWriter(folder) as writer:
        columns = Transformer(architecture, weights, writer, quantize=True).build_probe()
    return collect_samples(folder / GRAPH_FILE, columns, architecture.context_length)
