"""Maps stored panels for the operators that stream them.

ONNX Runtime would map them too, but not on huge pages, without which one stream is a tenth slower.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from despina.runners.paged.wiring import Wiring, drop_unused_constants
from despina.runners.stored import data_file, map_file, read_tensor

#: By operator: each input that has panels, and the attribute that says where in it they begin.
_OFFSETS = {
    "PackedMatMul": {0: "matrix.offset"},
    "PackedHeadMatMul": {0: "matrix.offset"},
    "PackedExperts": {5: "up.offset", 6: "down.offset"},
}


def map_panels(graph: onnx.GraphProto, path: Path, fits: bool) -> dict[str, NDArray[np.uint8]]:
    """Rewrites a fused `graph`. Returns the data files, which each run must now be fed."""
    constants, files = Wiring(graph).constants, dict[str, NDArray[np.uint8]]()
    for node in graph.node:
        for index, name in _OFFSETS.get(node.op_type, {}).items():
            if not ((tensor := constants.get(node.input[index])) and tensor.external_data):
                continue
            read_tensor(path, tensor)  # It refuses a file that is too short.
            place = {entry.key: entry.value for entry in tensor.external_data}
            node.input[index] = feed = f"mapped.{place['location']}"
            [offset] = (each for each in node.attribute if each.name == name)
            offset.i += int(place.get("offset", 0))
            if feed not in files:
                files[feed] = map_file(data_file(path, place["location"]), fits=fits)
    declare = onnx.helper.make_tensor_value_info
    graph.input.extend(declare(feed, onnx.TensorProto.UINT8, [None]) for feed in files)
    if files:
        drop_unused_constants(graph)
    return files
