"""Which layer each node of a stored graph belongs to, so that a range of layers can run alone.

A cut lies just before a layer's first norm. Nothing that is fused at load reaches across that
point, so the parts give the same bits as the whole.
"""

import re
from collections import Counter
from functools import cache

import onnx

from despina.kernels import schema
from despina.runners.paged.wiring import Node, drop_unused_constants
from despina.runners.stored import attributes, weight_sizes

#: The embedding counts as the layer before the first, and the head as the one after the last.
EMBEDDING = -1

_NUMBERED = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class Layers:
    """For a graph built from a checkpoint, where the tensors' names have the layers' numbers."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self.count = 1 + max(number for node in graph.node for number in _numbers_in(node))

        @cache
        def layer_of(name: str) -> int | None:
            if (node := self._makers.get(name)) is None:
                return EMBEDDING if name == schema.INPUT_IDS else None
            if schema.HIDDEN_STATES in node.input:
                return self.count
            earlier = (layer for each in node.input if (layer := layer_of(each)) is not None)
            return max([*_numbers_in(node), *earlier], default=None)

        #: By tensor. One that depends on no token, such as a position's angles, has no layer.
        self._layers = {name: at for name in self._makers if (at := layer_of(name)) is not None}

    def weight_bytes(self) -> Counter[int]:
        """By layer."""
        sizes = weight_sizes(self._graph)
        totals: Counter[int] = Counter()
        for node in self._graph.node:
            layer = self._layers.get(node.output[0], EMBEDDING)
            totals[layer] += sum(sizes.get(name, 0) for name in node.input)
        return totals

    def cuts(self) -> list[int]:
        """The layers that may begin a range: no layer is parted from the KV that it reads."""
        cuts = set(range(1, self.count))
        for node in self._graph.node:
            if source := attributes(node).get("kv_source"):
                first, last = self._layers[source.decode()], self._layers[node.output[0]]
                cuts -= set(range(first + 1, last + 1))
        return sorted(cuts)

    def keep(self, layers: range) -> None:
        """Rewrites the graph. The float tensors that cross a cut become inputs and outputs."""
        graph = self._graph
        own = {name for name, layer in self._layers.items() if layer in layers}
        made = own | self._shared_sources(own)
        nodes = [node for node in graph.node if node.output[0] in made]
        read = {name for node in nodes for name in node.input}
        elsewhere = {
            name for node in graph.node if node.output[0] not in made for name in node.input
        }
        wanted = elsewhere.union(output.name for output in graph.output)

        inputs = [each for each in graph.input if each.name in read]
        inputs += _floats(read.intersection(self._layers) - own)
        for field, items in (("node", nodes), ("input", inputs), ("output", _floats(own & wanted))):
            graph.ClearField(field)
            getattr(graph, field).extend(items)
        drop_unused_constants(graph)

    def _shared_sources(self, names: set[str]) -> set[str]:
        """What these are made from and has no layer. Each range computes that for itself."""
        found: set[str] = set()
        unvisited = list(names)
        while unvisited:
            for name in self._makers[unvisited.pop()].input:
                if name in self._makers and name not in self._layers and name not in found:
                    found.update(filter(None, self._makers[name].output))
                    unvisited.append(name)
        return found


def _numbers_in(node: Node) -> list[int]:
    found = map(_NUMBERED.search, (*node.input, *node.output))
    return [int(each[1]) for each in found if each]


def _floats(names: set[str]) -> list[onnx.ValueInfoProto]:
    declare = onnx.helper.make_tensor_value_info
    return [declare(name, onnx.TensorProto.FLOAT, None) for name in sorted(names)]
