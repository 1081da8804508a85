"""Converts the models and lays them into the repository that Triton will serve."""

import multiprocessing
import shutil
import signal
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from despina import convert
from despina.convert.repository import Prepared, served_companions
from despina.errors import describe_failure
from despina.formats.manifest import GRAPH_FILE, companion_folder
from despina.formats.tasks import Task
from despina.protocol.tensors import logits_name, rank_name
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.deployment import Deployment, ModelSpec
from despina.supervisor.memory import MemoryWatch
from despina.supervisor.processes import Watchdog, ending_of
from despina.supervisor.ranks import rank_settings
from despina.supervisor.settings import Scaling

_SECONDS_TO_TIDY_UP = 5


@dataclass(frozen=True)
class ServedModel:
    spec: ModelSpec
    task: Task = Task.GENERATE
    #: The Triton models to load before its own.
    companions: tuple[str, ...] = ()
    #: Its further decoders, with `--data-parallel-size`.
    other_ranks: tuple[str, ...] = ()
    #: Why it cannot be served.
    problem: str | None = None
    #: Names that its user already knows it by, which it answers to unless another model does.
    aliases: tuple[str, ...] = ()
    #: Known only where several models have to share the memory.
    weights_bytes: int = 0
    #: The settings of each of its ranks or stages on this machine.
    shares: tuple[DecoderSettings, ...] = ()

    @property
    def names(self) -> list[str]:
        return [self.spec.id, *self.spec.aliases, *self.spec.decoder.lora_modules, *self.aliases]

    @property
    def ranks(self) -> list[str]:
        return [self.spec.triton_name, *self.other_ranks]


_Work = Callable[[ModelSpec], ServedModel]


def prepare_models(
    deployment: Deployment, repository: Path, unloadable: Container[str] = ()
) -> list[ServedModel]:
    """Several are all converted first, since each one's settings depend on the others.

    The KV budget goes to those that can be served, and not to the ids that are `unloadable`.
    """
    stamp = partial(_stamp, repository=repository, scaling=deployment.scaling)
    if len(deployment.models) == 1:
        return [_run_apart(stamp, deployment.models[0])]
    converted = [_run_apart(_convert, spec) for spec in deployment.listed]
    tasks = {model.spec.id: model.task for model in converted}
    broken = {model.spec.id: model for model in converted if model.problem}

    def with_shares(models: list[ServedModel]) -> dict[str, ModelSpec]:
        sharing = replace(deployment, listed=[model.spec for model in models])
        weights = [model.weights_bytes for model in converted]
        return {spec.id: spec for spec in sharing.models_given(tasks, weights)}

    while True:
        usable = [model for model in converted if model.spec.id not in broken]
        # An unloadable model keeps the settings that it had, for another attempt.
        specs = with_shares(usable)
        specs |= with_shares([model for model in usable if model.spec.id not in unloadable])
        stamped = {model_id: _run_apart(stamp, spec) for model_id, spec in specs.items()}
        if not (failed := {each: model for each, model in stamped.items() if model.problem}):
            return [(stamped | broken)[spec.id] for spec in deployment.listed]
        broken |= failed
        shutil.rmtree(repository, ignore_errors=True)


def _run_apart(work: _Work, spec: ModelSpec) -> ServedModel:
    """Works in a process of its own, which takes a conversion's memory with it when it ends."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_report, args=(sender, work, spec))
    memory = MemoryWatch()
    worker.start()
    sender.close()
    watchdog = Watchdog('kill -s KILL "$1"', str(worker.pid))
    try:
        served: ServedModel = receiver.recv()
    except EOFError:
        worker.join()
        problem = memory.explain(f"The conversion of {spec.path} {ending_of(worker.exitcode or 0)}")
        served = ServedModel(spec, problem=problem)
    except KeyboardInterrupt:
        worker.terminate()
        worker.join(_SECONDS_TO_TIDY_UP)
        raise
    finally:
        watchdog.finish()
        worker.join()
    return served


def _report(sender: Connection, work: _Work, spec: ModelSpec) -> None:
    # Our parent passes these on as SIGTERM, and a second interruption would cut the tidying short.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(KeyboardInterrupt):
        try:
            sender.send(work(spec))
        except Exception as error:
            sender.send(ServedModel(spec, problem=describe_failure(error)))


def _convert(spec: ModelSpec) -> ServedModel:
    prepared = convert.prepare(spec.path, spec.source, must_fit=True)
    return ServedModel(spec, prepared.manifest.task, weights_bytes=_weigh(prepared))


def _weigh(prepared: Prepared) -> int:
    from despina.runners.stored import weights_bytes  # It brings in the onnx package.

    folders = [companion_folder(prepared.folder, name) for name in prepared.companions]
    graphs = [folder / GRAPH_FILE for folder in (prepared.folder, *folders)]
    return sum(weights_bytes(graph) for graph in graphs if graph.is_file())


def _stamp(spec: ModelSpec, repository: Path, scaling: Scaling) -> ServedModel:
    prepared = convert.prepare(spec.path, spec.source, must_fit=scaling.nnodes == 1)
    decoder = with_draft_model(spec.decoder, spec.source)
    task = prepared.manifest.task
    weights_bytes = _weigh(prepared) // scaling.nnodes if scaling.binds_ranks else 0
    shares = [decoder]
    if task.generates:
        shares = rank_settings(decoder, scaling, weights_bytes=weights_bytes)
    first, *others = shares[: scaling.data_parallel_size]  # Any more are pipeline stages'.
    ranks = {rank_name(spec.id, rank): each for rank, each in enumerate(others, start=1)}
    linked = convert.link_model(prepared, repository, spec.id, first, ranks).folder.parent
    # The logits model would open all of a pipeline's layers for whoever called it.
    unloaded = logits_name(spec.id) if scaling.pipeline_parallel_size > 1 else None
    companions = tuple(name for name in served_companions(linked) if name != unloaded)
    return ServedModel(
        spec, task, companions, tuple(ranks), aliases=prepared.aliases, shares=tuple(shares)
    )


def with_draft_model(decoder: DecoderSettings, source: SourceSettings) -> DecoderSettings:
    """Converts `spec_model`, since the decoder takes only a converted model's folder."""
    if decoder.spec_model is None:
        return decoder
    access = SourceSettings(hf_token=source.hf_token, download_dir=source.download_dir)
    draft = convert.prepare_decoder(decoder.spec_model, access)
    return decoder.model_copy(update={"spec_model": str(draft.folder)})
