"""Recognises an encoder, and writes its version folder."""

import logging
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from despina.convert.description import tokenizer_files
from despina.convert.embedding.modules import MODULES_FILE, Recipe, read_recipe
from despina.convert.imported import files
from despina.convert.imported.importer import bits_to_quantize_to, find_hints
from despina.convert.imported.quantizer import FLOAT_ACTIVATIONS, quantization_of, quantize_graph
from despina.errors import SetupError, quoted
from despina.formats.embedding import FORMAT_FILE, EncoderFormat
from despina.formats.manifest import GRAPH_FILE
from despina.runners.encoder import INPUT_NAMES, EncoderRunner
from despina.runners.stock.signature import Tensor
from despina.sources.files import read_json_object
from despina.sources.settings import SourceSettings
from despina.sources.source import Source
from despina.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUT = "sentence_embedding"
_WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_FALLBACK_CONTEXT_LENGTH = 512
#: Transformers writes 1e30 for a tokenizer without a limit.
_LONGEST_REAL_LIMIT = 2**24
#: These count positions from 2, and so take two tokens fewer than their table has rows.
_LATE_STARTERS = ("roberta", "xlm-roberta", "camembert", "mpnet")
#: Of the largest value. Rounding stays far below it, and a shared scale or a leaky mask above.
_BATCH_TOLERANCE = 1e-3


def is_encoder(source: Source, settings: SourceSettings) -> bool:
    """For a source with ONNX files: whether it gives vectors, and was not meant to give logits."""
    if MODULES_FILE in source.files:
        return True
    if any(name in str(source.read_json("config.json").get("architectures")) for name in _WRITERS):
        return False
    graph = files.load_graph(source.path(files.choose_graph(source, settings.onnx_file))).graph
    outputs = {output.name for output in graph.output}
    return "logits" not in outputs and not outputs.isdisjoint([*_TOKEN_OUTPUTS, _POOLED_OUTPUT])


def import_encoder(source: Source, settings: SourceSettings, folder: Path) -> None:
    recipe = read_recipe(source)
    if settings.onnx_file is None and not any(name.endswith(".onnx") for name in source.files):
        raise SetupError(
            f"{source.origin} is an embedding model with no ONNX file. Serve an ONNX copy, such as "
            "Xenova/all-MiniLM-L6-v2, or export one: SentenceTransformer(MODEL, backend='onnx')"
            ".save_pretrained(FOLDER)."
        )
    graph_name = files.choose_graph(source, settings.onnx_file)
    title, subfolder = f"{graph_name} in {source.origin}", posixpath.dirname(graph_name)
    path = source.path(graph_name)
    model = files.load_graph(path)
    inputs, outputs = files.declared_tensors(model)
    dtypes = _input_types(title, inputs)
    output = _choose_output(title, outputs, recipe)
    for name, original in tokenizer_files(source, settings, subfolder).items():
        if "/" not in name:
            shutil.copyfile(original, folder / name)
    data = files.fetch_data(source, graph_name, model)
    if bits := bits_to_quantize_to(title, quantization_of(model), settings.quantization):
        # 8-bit activations take MiniLM's cosine with its float32 vectors below 0.999.
        quantize_graph(model, path, bits, 0, folder, FLOAT_ACTIVATIONS)
    else:
        files.lay_out({GRAPH_FILE: path, **data}, folder, may_link=True)

    runner = EncoderRunner(folder / GRAPH_FILE, dtypes, output, threads=1)
    width, can_batch = _try_out(title, runner, Tokenizer.load(folder))
    form = EncoderFormat(
        quantization=quantization_of(model),
        context_length=_context_length(source, settings, subfolder, folder, recipe),
        prefix=recipe.prefix,
        lowercases=recipe.lowercases,
        can_batch=can_batch,
        inputs=dtypes,
        output=output,
        width=width,
        pooling=[] if output == _POOLED_OUTPUT else recipe.pooling or ["MEAN"],
        dimensions=recipe.dimensions,
        normalize=recipe.normalize,
    )
    (folder / FORMAT_FILE).write_text(form.model_dump_json(indent=2) + "\n", "utf-8")


def _input_types(title: str, inputs: Sequence[Tensor]) -> dict[str, str]:
    for tensor in inputs:
        if tensor.name not in INPUT_NAMES:
            raise SetupError(
                f"{title} has the input {quoted(tensor.name)}, which Despina cannot supply. An "
                f"embedding model may take {', '.join(INPUT_NAMES)}. Export it for the task "
                "feature-extraction."
            )
    return {tensor.name: tensor.dtype for tensor in inputs}


def _choose_output(title: str, outputs: Sequence[Tensor], recipe: Recipe) -> str:
    """A graph's own pooling is trusted over our default, but not over the model's files."""
    given = [tensor.name for tensor in outputs]
    preferred = [*([] if recipe.pooling else [_POOLED_OUTPUT]), *_TOKEN_OUTPUTS, _POOLED_OUTPUT]
    for name in preferred:
        if name in given:
            return name
    raise SetupError(
        f"{title} returns {quoted(', '.join(given))}, and no last_hidden_state. Export it for the "
        "task feature-extraction."
    )


def _try_out(title: str, runner: EncoderRunner, tokenizer: Tokenizer) -> tuple[int, bool]:
    """The width of the output, and whether a row is the same padded and in company as alone."""
    row, other = tokenizer.encode("A short one."), tokenizer.encode("And this, which is longer.")
    try:
        [alone] = runner.run([row], len(row))
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise SetupError(
            f"{title} failed on a short text: {error} Check that the tokenizer is its own, and "
            "that it was exported with dynamic axes."
        ) from error
    try:
        in_company, _ = runner.run([row, other], len(row) + len(other))
        can_batch = np.abs(in_company - alone).max() <= _BATCH_TOLERANCE * np.abs(alone).max()
    except Exception:  # Its batch size is fixed at one.
        can_batch = False
    if not can_batch:
        _log.warning("%s runs one input at a time, since a batch would change its vectors.", title)
    return alone.shape[-1], bool(can_batch)


def _context_length(
    source: Source, settings: SourceSettings, subfolder: str, folder: Path, recipe: Recipe
) -> int:
    """As in sentence-transformers, its own limit stands before the tokenizer's."""
    positions = find_hints(source, subfolder, settings).context_length
    if positions and source.read_json("config.json").get("model_type") in _LATE_STARTERS:
        positions -= 2
    config = folder / "tokenizer_config.json"
    stated = recipe.max_length or (
        read_json_object(config).get("model_max_length") if config.exists() else None
    )
    limits = [n for n in (positions, stated) if isinstance(n, int) and 0 < n <= _LONGEST_REAL_LIMIT]
    return min(limits, default=_FALLBACK_CONTEXT_LENGTH)
