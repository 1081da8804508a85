"""From a safetensors checkpoint to the packed graph, one tensor at a time."""

from pathlib import Path

from despina.convert.checkpoint.architecture import Architecture
from despina.convert.checkpoint.graph import Transformer
from despina.convert.checkpoint.weights import Weights
from despina.convert.checkpoint.writer import GraphWriter
from despina.convert.settings import Quantization
from despina.convert.source import Source


def write_graph(
    source: Source, architecture: Architecture, quantization: Quantization, folder: Path
) -> None:
    """Writes model.onnx and its external data into `folder`."""
    with Weights(source, architecture.family.layout) as weights, GraphWriter(folder) as writer:
        Transformer(architecture, weights, writer, quantization).build()
        weights.check_all_used()
        config = architecture.config
        writer.save(config.vocab_size, config.hidden_size, architecture.context_length)
