"""`despina serve`: prepare the models, start Triton and the gateway, and look after both."""

import logging
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from despina.clock import awake
from despina.errors import SetupError, UsageError
from despina.supervisor.decoders import REPOSITORY, Decoders
from despina.supervisor.deployment import Deployment, report_broken
from despina.supervisor.gateway import Gateway
from despina.supervisor.greeting import (
    example_route,
    gateway_greeting,
    headless_greeting,
)
from despina.supervisor.health import serving_health
from despina.supervisor.installation import check_machine, check_port, warn_if_exposed
from despina.supervisor.memory import MemoryWatch
from despina.supervisor.preparation import ServedModel, prepare_models
from despina.supervisor.restarts import Service, supervise
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.stages import Stages
from despina_gateway.listening import check_listening
from despina_gateway.settings import CatalogueEntry, Plan

_SECONDS_FOR_GATEWAY = 60

log = logging.getLogger(__name__)


def serve(deployment: Deployment) -> None:
    """Returns after Ctrl-C or SIGTERM. A second one cuts the wait for requests short."""
    with suppress(KeyboardInterrupt), running(deployment) as (services, greeting):
        with suppress(KeyboardInterrupt):
            print(greeting, flush=True)
            _notify_systemd("READY=1")
            supervise(services, deployment.supervision.max_restarts)
        _notify_systemd("STOPPING=1")
        log.info(
            "Stopping. Requests have %g seconds to finish; Ctrl-C again ends them.",
            deployment.supervision.shutdown_timeout,
        )
        drain(services, deployment.supervision.shutdown_timeout)


@contextmanager
def running(deployment: Deployment) -> Iterator[tuple[list[Service], str]]:
    """Gives the started services, and a greeting that says how to call them. Leaving kills them."""
    if deployment.gateway:
        check_listening(deployment.gateway)
    if health_port := deployment.scaling.health_port:
        check_port(deployment.triton.triton_host, health_port, "--health-port")
    check_machine(deployment.triton)
    warn_if_exposed(deployment.triton)
    with ExitStack() as cleanup:
        try:
            started = _start(deployment, cleanup, unloadable=set())
        except _SharesFreed as freed:
            log.info("Starting again, to give the other models the KV budget that this frees.")
            cleanup.close()
            started = _start(deployment, cleanup, freed.unloadable)
        yield started


@dataclass
class _SharesFreed(Exception):
    """These models had a share of the KV budget, and failed to load."""

    unloadable: set[str]


def _start(
    deployment: Deployment, cleanup: ExitStack, unloadable: set[str]
) -> tuple[list[Service], str]:
    scratch = cleanup.enter_context(ScratchFolder())
    models = _prepare(deployment, scratch.path / REPOSITORY, unloadable)
    stages = _lay_out_stages(deployment, scratch, models[0])
    if stages and deployment.scaling.node_rank:
        cleanup.callback(stages.kill)
        stages.start()
        return [stages], f"Despina is ready, and joins node 0 at {stages.master_address}.\n"

    usable = [model for model in models if not model.problem]
    health_port = deployment.scaling.health_port
    decoders = Decoders(scratch, deployment.triton, usable, bool(health_port), stages)
    cleanup.callback(decoders.kill)
    if health_port:
        cleanup.enter_context(serving_health(deployment.triton.triton_host, health_port, decoders))
    sharers = set() if unloadable else _kv_sharers(deployment, usable)
    if deployment.gateway is None:
        _start_decoders(decoders, sharers)
        return [decoders], headless_greeting(deployment.triton, decoders.loaded[0])

    default = min(usable, key=lambda model: not model.task.generates)
    catalogue = [_entry(model, models, is_default=model is default) for model in models]
    gateway = Gateway(Plan(settings=deployment.gateway, catalogue=catalogue))
    cleanup.callback(gateway.kill)
    gateway.start()
    _start_decoders(decoders, sharers)
    _wait_until_ready(gateway)
    examples = [(loaded.model_id, example_route(loaded)) for loaded in decoders.loaded]
    examples += [(m.spec.id, m.task.route) for m in usable if not m.spec.eager]
    return [gateway, decoders], gateway_greeting(deployment.gateway, *examples[0])


def _kv_sharers(deployment: Deployment, models: list[ServedModel]) -> set[str]:
    own_pools = {spec.id for spec in deployment.listed if spec.decoder.kv_cache_memory_bytes}
    return {model.spec.id for model in models if model.task.generates} - own_pools


def _start_decoders(decoders: Decoders, kv_sharers: set[str]) -> None:
    decoders.start()
    if (failed := kv_sharers.intersection(decoders.problems)) and kv_sharers - failed:
        raise _SharesFreed(failed)


def _prepare(deployment: Deployment, repository: Path, unloadable: set[str]) -> list[ServedModel]:
    models = prepare_models(deployment, repository, unloadable)
    problems = {model.spec.id: model.problem for model in models if model.problem}
    report_broken(problems, len(models), needs_all=bool(deployment.scaling.health_port))
    scaling = deployment.scaling
    is_divided = scaling.binds_ranks or scaling.pipeline_parallel_size > 1
    if is_divided and not any(model.task.generates for model in models):
        raise UsageError(
            "--pipeline-parallel-size, --data-parallel-size and --numa-bind mean nothing for "
            f"{models[0].task.noun}. Give it more cores with --threads."
        )
    return models


def _lay_out_stages(
    deployment: Deployment, scratch: ScratchFolder, model: ServedModel
) -> Stages | None:
    scaling = deployment.scaling
    if scaling.pipeline_parallel_size == 1:
        return None
    decoder = scratch.path / REPOSITORY / model.spec.triton_name
    stages = Stages(scratch, decoder, model, deployment)
    if scaling.nnodes > 1 and not scaling.node_rank:
        log.info("Waiting for the other nodes to join at %s.", stages.master_address)
    return stages


def _entry(model: ServedModel, models: list[ServedModel], is_default: bool) -> CatalogueEntry:
    claims = Counter(name for each in models for name in each.names)
    return CatalogueEntry(
        id=model.spec.id,
        triton_name=model.spec.triton_name,
        other_ranks=list(model.other_ranks),
        eager=model.spec.eager,
        default=is_default,
        aliases=[*model.spec.aliases, *(name for name in model.aliases if claims[name] == 1)],
        adapters=list(model.spec.decoder.lora_modules),
        task=model.task,
        companions=list(model.companions),
        problem=model.problem,
    )


def _wait_until_ready(gateway: Gateway) -> None:
    deadline = awake() + _SECONDS_FOR_GATEWAY
    while not gateway.is_ready():
        if fault := gateway.fault():
            raise SetupError(MemoryWatch().explain(f"{gateway.name} {fault} as it started"))
        if awake() > deadline:
            raise SetupError(
                f"{gateway.name} did not become healthy in {_SECONDS_FOR_GATEWAY} seconds. "
                "--log-level debug may show why."
            )
        time.sleep(0.05)


def _notify_systemd(state: str) -> None:
    """For a unit with `Type=notify`. An address that begins with @ is an abstract socket's."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), re.sub("^@", "\0", address))


def drain(services: list[Service], timeout: float) -> None:
    deadline = awake() + timeout
    for service in services:
        service.drain(deadline)
