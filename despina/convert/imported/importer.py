"""Turns an ONNX file into a logits model's version folder."""

import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto

from despina.convert.description import GraphFacts, tokenizer_files, tokenizer_source
from despina.convert.imported import files
from despina.convert.imported.checks import check_rewrite, explained_run_errors, trial_logits
from despina.convert.imported.context import context_length, switches_in_graph
from despina.convert.imported.hints import Hints, read_hints
from despina.convert.imported.quantizer import quantization_of, quantize_graph
from despina.convert.imported.rebuild import Rebuilder
from despina.convert.imported.recognise import recognise
from despina.convert.imported.rewrite import NotRewritable, has_group_query_attention, rewrite
from despina.errors import SetupError
from despina.formats.imported import ORIGINAL_GRAPH_FILE
from despina.formats.manifest import GRAPH_FILE
from despina.models.quantization.rtn import Bits
from despina.runners.stock.signature import Array, Signature
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

logger = logging.getLogger(__name__)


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
    originals = {GRAPH_FILE: path, **data}

    switches = list(switches_in_graph(model, path))
    has_fused_attention = has_group_query_attention(model)
    with TemporaryDirectory(dir=graph_folder) as scratch:
        decoder = None
        if not has_fused_attention:
            tokenizer = tokenizer_files(source, settings, subfolder)["tokenizer.json"]
            with _falling_back(title):
                rebuilder = Rebuilder(model, path, signature, hints, tokenizer)
                _rebuild(title, rebuilder, originals, bits, Path(scratch))
                decoder = rebuilder.decoder
        # The export itself stays, for the other runners and for callers of the logits model.
        if bits:
            quantize_graph(model, path, bits, signature.num_logits, graph_folder)
        else:
            files.lay_out(originals, graph_folder, may_link=not has_fused_attention)
        signature.write(graph_folder)
        facts = partial(GraphFacts, quantization=quantization_of(model), subfolder=subfolder)
        if decoder:
            (graph_folder / GRAPH_FILE).rename(graph_folder / ORIGINAL_GRAPH_FILE)
            for name in (GRAPH_FILE, files.REBUILT_DATA_FILE):
                Path(scratch, name).rename(graph_folder / name)
            return facts(
                "paged",
                context_length=decoder.context_length,
                long_context_length=decoder.long_context_length,
            )

    length = context_length(title, hints, signature, switches)
    logits = trial_logits(title, graph_folder / GRAPH_FILE, signature)
    if has_fused_attention:
        with _falling_back(title):
            _rewrite(model, signature, logits, graph_folder)
            return facts("paged", context_length=length)
    return facts("stock", context_length=length)


def find_hints(source: Source, subfolder: str, settings: SourceSettings) -> Hints:
    """A bare graph's configuration is taken from where its tokenizer is."""
    places = [(source, subfolder), (source, "")]
    if settings.tokenizer:
        places.append((tokenizer_source(source, settings), ""))
    return read_hints(*places)


def bits_to_quantize_to(title: str, own: str, asked: str) -> Bits | None:
    if asked in ("auto", own):
        return None
    if own != "none":
        raise SetupError(
            f"--quantization {asked} cannot be applied, because {title} is already {own}. Leave "
            "it out, or start from an unquantised file."
        )
    return 8 if asked == "int8" else 4


@contextmanager
def _falling_back(title: str) -> Iterator[None]:
    try:
        yield
    except NotRewritable as reason:
        logger.warning("%s runs on the slower stock runner, because %s.", title, reason)


def _rebuild(
    title: str, rebuilder: Rebuilder, originals: dict[str, Path], bits: Bits | None, folder: Path
) -> None:
    rebuilder.write("none", folder)
    files.lay_out(originals, folder / "original", may_link=True)
    with explained_run_errors(title):
        rebuilder.verify(folder / "original" / GRAPH_FILE, folder)
    if bits:
        rebuilder.write("int8" if bits == 8 else "int4", folder)


def _rewrite(model: ModelProto, signature: Signature, logits: Array, graph_folder: Path) -> None:
    graph, original = graph_folder / GRAPH_FILE, graph_folder / ORIGINAL_GRAPH_FILE
    graph.rename(original)
    try:
        graph.write_bytes(rewrite(model, signature).SerializeToString())
        check_rewrite(original, graph, signature, logits)
    except NotRewritable:
        original.replace(graph)
        raise
