"""Computes tensors inside a graph, which may be unfinished, with as few of its nodes as it can."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray
from onnx import helper

from despina.kernels import schema
from despina.runners.paged.session import Feeds, PackedSession
from despina.runners.paged.wiring import drop_unused_constants
from despina.runners.stored import attributes
from despina.settings import DecoderSettings

_SETTINGS = DecoderSettings(kv_cache_dtype="float32", packed_cache_size=0)


class ProbeText(NamedTuple):
    """What a graph is run on: whole sequences, end to end."""

    sequences: Sequence[Sequence[int]]
    hidden_size: int
    inset_width: int = 0


def probe(
    model: onnx.ModelProto,
    path: Path,
    text: ProbeText,
    wanted: Sequence[str],
    known: Container[str],
    read_known: Callable[[str], NDArray[Any]],
) -> Feeds:
    """The `wanted` tensors, with a row for each token. It cuts `model` down to do so."""
    graph, declare = model.graph, helper.make_tensor_value_info
    kv_sources = keep_makers(graph, wanted, known)
    read = {name for node in graph.node for name in node.input}
    read -= {name for node in graph.node for name in node.output}
    feeds = {name: read_known(name) for name in read if name in known}
    graph.input.extend(
        declare(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    )
    of_step = schema.graph_inputs() + schema.state_inputs()
    of_step += schema.media_inputs(text.inset_width)
    graph.input.extend(each for each in of_step if each.name in read)
    graph.output.extend(map(helper.make_empty_tensor_value_info, [*wanted, *kv_sources]))
    drop_unused_constants(graph)
    session = PackedSession(model, path, _SETTINGS)
    feeds |= session.feeds_of_whole(text.sequences)
    if kv_sources:  # Nothing else would make them write the pool before it is read.
        session.run(feeds, kv_sources)
    return dict(zip(wanted, session.run(feeds, wanted), strict=True))


def keep_makers(graph: onnx.GraphProto, wanted: Sequence[str], known: Container[str]) -> list[str]:
    """Drops the nodes that are not needed. Returns those whose keys and values another reads."""
    needed, kv_sources = set(wanted), []
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
            continue
        needed.update(name for name in node.input if name and name not in known)
        if source := attributes(node).get("kv_source"):
            kv_sources.append(source.decode())
            needed.add(source.decode())
    return kv_sources
