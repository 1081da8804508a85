"""Takes an encoder's or a classifier's ONNX graph."""

import logging
import posixpath
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import ModelProto

from despina.convert.embedding.modules import Recipe
from despina.convert.imported import files
from despina.convert.imported.importer import bits_to_quantize_to, find_hints
from despina.convert.imported.quantizer import FLOAT_ACTIVATIONS, quantization_of, quantize_graph
from despina.embedding.runner import INPUT_NAMES, PackedRunner, PaddedRunner, TokenizedInput
from despina.errors import SetupError, quoted
from despina.formats.embedding import EncoderFormat
from despina.formats.manifest import GRAPH_FILE
from despina.models.architecture import read_encoder
from despina.models.config import Config
from despina.models.readers.onnx import read_tensors
from despina.protocol.step import Floats
from despina.runners.stock.local import LocalGraph
from despina.runners.stock.signature import GraphTensor
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.sources.source import Source
from despina.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUT, _LOGITS = "sentence_embedding", "logits"
#: These count positions from 2, and so take two tokens fewer than their table has rows.
_LATE_STARTERS = ("roberta", "xlm-roberta", "camembert", "mpnet")
#: Of the largest value. Rounding stays far below it, and a shared scale or a leaky mask above.
_TOLERANCE = 1e-3
#: Long enough for a wrong rope or a short window to show.
_TRIAL_TOKENS = 160


def gives_vectors(graph: Path) -> bool:
    outputs = {output.name for output in files.load_graph(graph).graph.output}
    return _LOGITS not in outputs and not outputs.isdisjoint([*_TOKEN_OUTPUTS, _POOLED_OUTPUT])


def import_encoder(
    source: Source,
    settings: SourceSettings,
    graph_name: str,
    recipe: Recipe,
    is_classifier: bool,
    folder: Path,
) -> EncoderFormat:
    """`folder` has the tokenizer already. The context length is 0 if no config gives it."""
    title, path = f"{graph_name} in {source.origin}", source.path(graph_name)
    model = files.load_graph(path)
    inputs, outputs = files.declared_tensors(model)
    hints = find_hints(source, posixpath.dirname(graph_name), settings)
    positions = hints.context_length or 0
    form = EncoderFormat(
        quantization=quantization_of(model),
        context_length=positions - 2 * (hints.config.get("model_type") in _LATE_STARTERS),
        inputs=_input_types(title, inputs),
        output=_choose_output(title, outputs, recipe, is_classifier),
        width=0,
        pooling=[],
        normalize=True,
    )
    form.pooling = ["MEAN"] if form.output in _TOKEN_OUTPUTS else []
    data = files.fetch_data(source, graph_name, model)
    bits = bits_to_quantize_to(title, form.quantization, settings.quantization)
    tokenizer = Tokenizer.load(folder)
    if bits == 8 and form.pooling and _rebuild(model, path, hints.config, form, tokenizer, folder):
        return form
    if bits:
        # ONNX Runtime's 8-bit activations take MiniLM's cosine with float32 below 0.999.
        quantize_graph(model, path, bits, 0, folder, FLOAT_ACTIVATIONS)
        form.quantization = quantization_of(model)
    else:
        files.lay_out({GRAPH_FILE: path, **data}, folder, may_link=True)
    form.width, form.can_batch = _try_out(title, _open(folder / GRAPH_FILE, form), tokenizer)
    return form


def _open(graph: Path, form: EncoderFormat) -> PaddedRunner:
    return PaddedRunner(LocalGraph(graph, 1), form.inputs, form.output, _TRIAL_TOKENS, False)


def _rebuild(
    model: ModelProto,
    path: Path,
    config: Config,
    form: EncoderFormat,
    tokenizer: Tokenizer,
    folder: Path,
) -> bool:
    """Writes a packed int8 graph of the export's weights, if a float32 one gives its vectors."""
    tensors = read_tensors(model, path)
    length = min(_TRIAL_TOKENS, form.context_length)
    row = TokenizedInput((tokenizer.encode("Any text will do for this.") * length)[:length])
    try:
        encoder = read_encoder(config, "Its model")
        with TemporaryDirectory(dir=folder) as scratch:
            encoder.write(tensors, "the graph", False, Path(scratch))
            graph, settings = Path(scratch, GRAPH_FILE), DecoderSettings(packed_cache_size=0)
            [found] = PackedRunner(graph, settings, is_quantized=False).run([row])
        if not _agree(found, _open(path, form).run([row])[0]):
            raise SetupError("Its vectors differ from those of the model in its config.json.")
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        _log.info("The graph keeps its own operators, so int8 will be no faster. %s", error)
        return False
    encoder.write(tensors, "the graph", True, folder)
    form.quantization, form.is_packed, form.width = "int8", True, encoder.hidden_size
    return True


def _agree(found: Floats, expected: Floats) -> bool:
    bound = _TOLERANCE * np.abs(expected).max()
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= bound)


def _input_types(title: str, inputs: Sequence[GraphTensor]) -> dict[str, str]:
    for tensor in inputs:
        if tensor.name not in INPUT_NAMES:
            raise SetupError(
                f"{title} has the input {quoted(tensor.name)}, which Despina cannot supply. It "
                f"may take {', '.join(INPUT_NAMES)}. Export it for the task feature-extraction or "
                "text-classification."
            )
    return {tensor.name: tensor.dtype for tensor in inputs}


def _choose_output(
    title: str, outputs: Sequence[GraphTensor], recipe: Recipe, is_classifier: bool
) -> str:
    """A graph's own pooling is trusted over our default, but not over the model's files."""
    given = [tensor.name for tensor in outputs]
    wanted, task = [*_TOKEN_OUTPUTS, _POOLED_OUTPUT], "feature-extraction"
    if is_classifier:
        wanted, task = [_LOGITS], "text-classification"
        given = [tensor.name for tensor in outputs if len(tensor.shape) <= 2]
    elif _POOLED_OUTPUT in given and not recipe.pooling:
        return _POOLED_OUTPUT
    for name in wanted:
        if name in given:
            return name
    shown = ", ".join(f"{tensor.name} with {len(tensor.shape)} axes" for tensor in outputs)
    raise SetupError(
        f"{title} returns {quoted(shown)}, and no {wanted[0]} for a text. Export it for the task "
        f"{task}."
    )


def _try_out(title: str, runner: PaddedRunner, tokenizer: Tokenizer) -> tuple[int, bool]:
    """The width of the output, and whether a row is the same padded and in company as alone."""
    row, other = (
        TokenizedInput(tokenizer.encode(text))
        for text in ("A short one.", "And this, which is longer.")
    )
    try:
        [alone] = runner.run([row])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise SetupError(
            f"{title} failed on a short text: {error} Check that the tokenizer is its own, and "
            "that it was exported with dynamic axes."
        ) from error
    try:
        can_batch = _agree(runner.run([row, other])[0], alone)
    except Exception:  # Its batch size is fixed at one.
        can_batch = False
    if not can_batch:
        _log.warning("%s runs one input at a time, since a batch would change its vectors.", title)
    return alone.shape[-1], can_batch
