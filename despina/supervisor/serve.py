"""`despina serve`: prepare the models, start Triton and the gateway, and look after both."""

import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from despina.clock import awake
from despina.errors import SetupError, UsageError
from despina.protocol.keys import Keyring
from despina.supervisor.decoders import Decoders
from despina.supervisor.deployment import Deployment, report_broken
from despina.supervisor.gateway import Gateway
from despina.supervisor.greeting import gateway_greeting, headless_greeting
from despina.supervisor.health import serving_health
from despina.supervisor.installation import check_machine, check_port, warn_if_exposed
from despina.supervisor.manager.catalogue import Catalogue, ManagedModel
from despina.supervisor.manager.manager import ModelManager
from despina.supervisor.manager.service import ManagerService
from despina.supervisor.memory import MemoryWatch
from despina.supervisor.restarts import Service, supervise
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.settings import TritonSettings
from despina.supervisor.stages import Stages
from despina_gateway.listening import check_listening
from despina_gateway.settings import GatewaySettings, Plan

#: Where the models are, within the scratch folder.
_REPOSITORY = "repository"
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
        yield _start(deployment, cleanup)


def _start(deployment: Deployment, cleanup: ExitStack) -> tuple[list[Service], str]:
    scratch = cleanup.enter_context(ScratchFolder())
    catalogue = cleanup.enter_context(closing(Catalogue(deployment, scratch.path / _REPOSITORY)))
    _check(catalogue, deployment)
    stages = _lay_out_stages(deployment, scratch, catalogue.named[0])
    if stages and deployment.scaling.node_rank:
        cleanup.callback(stages.kill)
        stages.start()
        return [stages], f"Despina is ready, and joins node 0 at {stages.master_address}.\n"

    manager = ModelManager(catalogue, deployment.loading.unload_after)
    cleanup.enter_context(ManagerService(manager, deployment).listening(scratch.path))
    decoders = Decoders(scratch, deployment, manager, stages)
    cleanup.callback(decoders.kill)
    if health_port := deployment.scaling.health_port:
        host, keyring = deployment.triton.triton_host, Keyring(deployment.triton.api_key)
        cleanup.enter_context(serving_health(host, health_port, decoders, manager, keyring))
    gateway = deployment.gateway and _gateway(deployment.gateway, deployment.triton, decoders)
    if gateway:
        cleanup.callback(gateway.kill)
        gateway.start()
    decoders.start()
    example = min(catalogue, key=lambda model: (bool(model.problem), not model.residence))
    if not (gateway and deployment.gateway):
        return [decoders], headless_greeting(deployment.triton, example.id, example.abilities)
    _wait_until_ready(gateway)
    return [gateway, decoders], gateway_greeting(deployment.gateway, example.id, example.abilities)


def _check(catalogue: Catalogue, deployment: Deployment) -> None:
    models, scaling = catalogue.named, deployment.scaling
    problems = {model.id: model.problem for model in models if model.problem}
    report_broken(problems, len(models), needs_all=bool(scaling.health_port))
    usable = [model for model in models if model.linked]
    task = usable[0].abilities.task
    tasks = {model.abilities.task for model in usable}
    if len(tasks) > 1 and any(each.generates for each in tasks):
        return
    # Then no other model reads an option that these do not.
    budget = {"kv_cache_memory_bytes": deployment.kv_budget} if deployment.kv_budget else {}
    usable[0].spec.decoder.model_copy(update=budget).check_read_by(task, usable[0].id)
    if not task.generates and (scaling.binds_ranks or scaling.pipeline_parallel_size > 1):
        raise UsageError(
            "--pipeline-parallel-size, --data-parallel-size and --numa-bind mean nothing for "
            f"{task.noun}. Give it more cores with --threads."
        )


def _lay_out_stages(
    deployment: Deployment, scratch: ScratchFolder, model: ManagedModel
) -> Stages | None:
    scaling = deployment.scaling
    if scaling.pipeline_parallel_size == 1 or not model.linked:
        return None
    decoder = scratch.path / _REPOSITORY / model.spec.triton_name
    stages = Stages(scratch, decoder, model.linked.shares, deployment)
    if scaling.nnodes > 1 and not scaling.node_rank:
        log.info("Waiting for the other nodes to join at %s.", stages.master_address)
    return stages


def _gateway(settings: GatewaySettings, triton: TritonSettings, decoders: Decoders) -> Gateway:
    if triton.api_key:  # It checks keys itself, and the guard would cost time in every step.
        url = f"unix:{decoders.grpc_socket}:{triton.triton_grpc_port}"
        settings = settings.model_copy(update={"triton_url": url})
    return Gateway(Plan(settings=settings))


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
