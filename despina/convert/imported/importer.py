"""Turns an ONNX file into a logits model's version folder."""

import logging
import posixpath
from pathlib import Path

from onnx import ModelProto

from despina.convert.description import GraphFacts, tokenizer_source
from despina.convert.imported import files
from despina.convert.imported.checks import check_rewrite, trial_logits
from despina.convert.imported.hints import Hints, read_hints
from despina.convert.imported.quantizer import quantization_of, quantize_graph
from despina.convert.imported.recognise import recognise
from despina.convert.imported.rewrite import NotRewritable, has_group_query_attention, rewrite
from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE
from despina.models.quantization.rtn import Bits
from despina.runners.stock.signature import ORIGINAL_GRAPH_FILE, Array, Signature
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

logger = logging.getLogger(__name__)

_FALLBACK_CONTEXT_LENGTH = 2048


def import_graph(source: Source, settings: SourceSettings, graph_folder: Path) -> GraphFacts:
    """Writes the graph, its data and its signature, and a packed twin where one can be made."""
    graph_name = files.choose_graph(source, settings.onnx_file)
    title = f"{graph_name} in {source.origin}"
    subfolder = posixpath.dirname(graph_name)
    hints = find_hints(source, subfolder, settings)
    path = source.fetch([graph_name]) / graph_name
    model = files.load_graph(path)
    signature = recognise(title, *files.declared_tensors(model), hints)
    bits = bits_to_quantize_to(title, quantization_of(model), settings.quantization)
    data = files.fetch_data(source, graph_name, model)

    is_candidate = has_group_query_attention(model)
    if bits:
        quantize_graph(model, path, bits, signature.num_logits, graph_folder)
    else:
        files.lay_out({GRAPH_FILE: path, **data}, graph_folder, may_link=not is_candidate)
    signature.write(graph_folder)
    logits = trial_logits(title, graph_folder / GRAPH_FILE, signature)
    is_paged = is_candidate and _add_packed_graph(title, model, signature, logits, graph_folder)
    return GraphFacts(
        runner="paged" if is_paged else "stock",
        quantization=quantization_of(model),
        context_length=context_length(title, hints),
        subfolder=subfolder,
    )


def find_hints(source: Source, subfolder: str, settings: SourceSettings) -> Hints:
    """A bare graph's configuration is taken from where its tokenizer is."""
    places = [(source, subfolder), (source, "")]
    if settings.tokenizer:
        places.append((tokenizer_source(source, settings), ""))
    return read_hints(*places)


def context_length(title: str, hints: Hints) -> int:
    if hints.context_length is None:
        logger.warning(
            "%s comes with no context length, so %d tokens are assumed. To change that, put a "
            "config.json with max_position_embeddings beside it or beside its tokenizer.",
            title,
            _FALLBACK_CONTEXT_LENGTH,
        )
    return hints.context_length or _FALLBACK_CONTEXT_LENGTH


def bits_to_quantize_to(title: str, own: str, asked: str) -> Bits | None:
    if asked in ("auto", own):
        return None
    if own != "none":
        raise SetupError(
            f"--quantization {asked} cannot be applied, because {title} is already {own}. Leave "
            "it out, or start from an unquantised file."
        )
    return 8 if asked == "int8" else 4


def _add_packed_graph(
    title: str, model: ModelProto, signature: Signature, logits: Array, graph_folder: Path
) -> bool:
    graph, original = graph_folder / GRAPH_FILE, graph_folder / ORIGINAL_GRAPH_FILE
    graph.rename(original)
    try:
        graph.write_bytes(rewrite(model, signature).SerializeToString())
        check_rewrite(original, graph, signature, logits)
    except NotRewritable as reason:
        original.replace(graph)
        logger.warning("%s runs on the slower stock runner, because %s.", title, reason)
        return False
    return True
