"""Opens ONNX Runtime sessions, with the same threading for every runner."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime as ort

from despina.errors import SetupError
from despina.kernels import library
from despina.machine import available_cpus
from despina.runners.stored import data_file

_FATAL_ONLY = 4


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or available_cpus()
    # Every error also arrives as an exception.
    options.log_severity_level = _FATAL_ONLY
    # Workers spin between the operators of a step. Between steps they leave the cores to others.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory pattern is planned and kept for each input shape, and ours rarely repeat.
    options.enable_mem_pattern = False
    return options


def open_session(graph: Path, threads: int | None) -> ort.InferenceSession:
    """Opens an ONNX file as it is."""
    return _open(str(graph.resolve()), graph, session_options(threads))


def open_packed_session(
    model: onnx.ModelProto, graph: Path, threads: int, worker_cpus: Sequence[list[int]] = ()
) -> ort.InferenceSession:
    """Opens `model`, which uses our operators and the external data of the file `graph`.

    `worker_cpus` pins each thread but the calling one.
    """
    options = session_options(threads)
    if worker_cpus:  # ONNX Runtime counts CPUs from 1.
        lists = (",".join(str(cpu + 1) for cpu in cpus) for cpus in worker_cpus)
        options.add_session_config_entry("session.intra_op_thread_affinities", ";".join(lists))
    options.register_custom_ops_library(library.load()._name)
    if folder := _follow_data_links(model, graph):
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
    return _open(model.SerializeToString(), graph, options)


def _follow_data_links(model: onnx.ModelProto, graph: Path) -> str | None:
    """Points each tensor at its real file, since ONNX Runtime refuses links out of a folder."""
    locations = [
        entry
        for tensor in model.graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    ]
    files = {name: data_file(graph, name) for name in {entry.value for entry in locations}}
    if not files:
        return None
    folder = os.path.commonpath([file.parent for file in files.values()])
    for entry in locations:
        entry.value = str(files[entry.value].relative_to(folder))
    return folder


def _open(model: str | bytes, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise SetupError(
            f"ONNX Runtime cannot open {graph}: {error} Download or convert the model again."
        ) from error
