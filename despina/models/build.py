"""Writes a decoder's packed graph: any family, from any reader's tensors, at any quantisation."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE
from despina.models.decoder import Decoder
from despina.models.graph import Graph
from despina.models.heads.mtp import mtp_tensors
from despina.models.progress import ResumableProgress
from despina.models.quantization.calibration import Calibration, read_text
from despina.models.readers.tensors import Tensor
from despina.models.readers.weights import Weights
from despina.models.writer import DATA_FILE, GraphWriter
from despina.sources.settings import Quantization

_log = logging.getLogger(__name__)


def write_graph(
    decoder: Decoder,
    stored: Mapping[str, Tensor],
    origin: str,
    quantization: Quantization,
    folder: Path,
    *,
    tokenizer: Path,
    work: Path | None = None,
    data_file: str = DATA_FILE,
) -> None:
    """Writes model.onnx and its external data into `folder`. `origin` names the model.

    A call that was interrupted is resumed by one with the same arguments and `work` folder.
    """
    with nullcontext(work) if work else TemporaryDirectory(dir=folder) as scratch:
        with (
            Weights(decoder.naming.text_model(stored), origin) as weights,
            GraphWriter(Path(scratch), data_file) as writer,
        ):
            graph = Graph(weights, writer, quantization != "none")
            if quantization == "int4":
                sizes = decoder.vocab_size, decoder.hidden_size, decoder.context_length
                text = read_text(tokenizer, *sizes)._replace(inset_width=decoder.inset_width)
                graph.calibration = Calibration(writer, text)
            decoder.write(graph, ResumableProgress(graph, len(decoder.layers)))
        _write_draft_head(decoder, stored, origin, quantization != "none", folder)
        for name in (GRAPH_FILE, data_file):
            Path(scratch, name).rename(folder / name)


def _write_draft_head(
    decoder: Decoder, stored: Mapping[str, Tensor], origin: str, quantized: bool, folder: Path
) -> None:
    head, num_layers = decoder.draft_head, len(decoder.layers)
    if head and (tensors := mtp_tensors(stored, decoder.naming, num_layers)):
        try:
            head = replace(head, has_media=bool(decoder.inset_width))
            head.write(tensors, origin, quantized, folder)
        except SetupError as error:  # The model is as good without it, and only slower.
            _log.warning("Its draft head is left out. %s", error)
