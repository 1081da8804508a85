"""Who makes and who reads each tensor of a graph, for the rewrites that happen at load."""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from despina.kernels import schema
from despina.runners.stored import attributes

Node = onnx.NodeProto


class Wiring:
    """A snapshot: it does not follow later changes to the graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self._outputs = {output.name for output in graph.output}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.node:
            for name in _names_read(node):
                self._readers[name].append(node)

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self._outputs or name in self._readers)

    def maker(self, name: str, op_type: str) -> Node | None:
        node = self._makers.get(name)
        return node if node and node.op_type == op_type else None

    def readers(self, name: str) -> list[Node]:
        """Empty for an output of the graph, which no rewrite may take away."""
        return [] if name in self._outputs else self._readers.get(name, [])

    def only_reader(self, name: str, op_type: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if [node.op_type for node in readers] == [op_type] else None

    def private_maker(self, name: str, op_type: str) -> Node | None:
        """The node that makes `name` for a single reader, which may therefore absorb it."""
        node = self.maker(name, op_type)
        return node if node and node.output[0] == name and len(self.readers(name)) == 1 else None


def narrowed_tensors(graph: onnx.GraphProto) -> set[str]:
    """Tensors that hold only the wanted rows, not every token."""
    narrowed = {schema.OUTPUT_ROWS}
    for node in graph.node:
        if narrowed.intersection(node.input):
            narrowed.update(filter(None, node.output))
    return narrowed


def drop_unused_constants(graph: onnx.GraphProto) -> None:
    wiring = Wiring(graph)
    for index in reversed(range(len(graph.initializer))):
        if not wiring.is_used(graph.initializer[index].name):
            del graph.initializer[index]


def _names_read(node: Node) -> Iterator[str]:
    yield from node.input
    if any(each.type == onnx.AttributeProto.GRAPH for each in node.attribute):
        for body in attributes(node).values():
            if isinstance(body, onnx.GraphProto):
                yield from (name for inner in body.node for name in _names_read(inner))
