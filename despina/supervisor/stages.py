"""A node's pipeline stages, other than the decoder, in a Triton of their own.

They cannot share the decoder's Triton: that opens its ports only once the decoder has loaded, and
the decoder calls its stages as it loads.
"""

import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from despina.clock import awake
from despina.convert.templates import complete_config, stored_parameters, write_model
from despina.convert.versions import default_version
from despina.errors import SetupError, UsageError
from despina.machine import memory_limit
from despina.protocol.addresses import bracketed, local_host
from despina.protocol.tensors import stage_name
from despina.runners.pipeline.placement import Placement, StageReport, refuse_unsupported
from despina.settings import DecoderSettings
from despina.supervisor.deployment import Deployment
from despina.supervisor.installation import check_port, free_ports
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.settings import TritonSettings
from despina.supervisor.triton import Triton, TritonError

_REPOSITORY = "stages"
_VLLM_MASTER_PORT = 29501
_SECONDS_BETWEEN_PROBES = 1.0
#: A stage that is told to stop does so once it has had no step for this long.
_IDLE_SECONDS = 2.0
#: Of --load-timeout. The rest lets the decoder say which stage is missing.
_WAITING_SHARE = 0.9

log = logging.getLogger(__name__)


def check_pipeline(deployment: Deployment) -> None:
    """Refuses now what would fail after the conversion."""
    scaling, (model, *others) = deployment.scaling, deployment.models
    if scaling.pipeline_parallel_size == 1:
        return
    if others or not model.eager:
        raise UsageError(
            "--pipeline-parallel-size is for one model, loaded at the start. Give it as MODEL."
        )
    refuse_unsupported(model.decoder)
    is_far = scaling.node_rank and not _is_loopback(scaling.master_addr)
    if is_far and _is_loopback(deployment.triton.triton_host):
        raise UsageError(
            "Node 0 must be able to call this node's Triton. Give --triton-host an address that "
            "it can reach, or 0.0.0.0, on a network that you trust."
        )
    if scaling.nnodes > 1 and not _shared_secret(deployment):
        raise UsageError(
            "The nodes need a secret, or anyone could pose as one. Give them all the same "
            "--pipeline-secret or --api-key, such as the output of: openssl rand -hex 16"
        )


def _shared_secret(deployment: Deployment) -> str | None:
    return deployment.scaling.pipeline_secret or next(iter(deployment.triton.api_key), None)


class Stages:
    name = "The stages' Triton"

    def __init__(
        self,
        scratch: ScratchFolder,
        decoder: Path,
        shares: list[DecoderSettings],
        deployment: Deployment,
    ) -> None:
        """Lays out the node's stages, and tells the decoder in the folder `decoder` of them."""
        scaling, settings = deployment.scaling, deployment.triton
        own_port, master_port = free_ports(2)
        master_port = scaling.master_port or (
            _VLLM_MASTER_PORT if scaling.nnodes > 1 else master_port
        )
        self.master_address = f"{bracketed(scaling.master_addr)}:{master_port}"
        if not scaling.node_rank:
            check_port(scaling.master_addr, master_port, "--master-port", "--master-addr")
            settings = _on_loopback(settings, own_port)
        self._scratch = scratch
        self._settings = settings
        self._names: list[str] = []
        self._triton: Triton | None = None
        self._probe: _StageProbe | None = None
        # A stage is as busy with loading its layers as with a step.
        self._patience = max(shares[0].stall_timeout, settings.load_timeout)

        served = default_version(decoder)
        stored = stored_parameters(served)
        secret = _shared_secret(deployment) or secrets.token_hex(16)
        for stage, share in zip(scaling.own_stages, shares, strict=True):
            folder, master_host = served, scaling.master_addr
            if stage:
                self._names.append(name := stage_name(decoder.name, stage))
                parameters = stored | share.as_parameters()
                folder = write_model(scratch.path / _REPOSITORY / name, "stage", parameters)
                complete_config(folder.parent)
                master_host = local_host(master_host)
            Placement(
                stage=stage,
                num_stages=scaling.pipeline_parallel_size,
                model_folder=served,
                memory_bytes=memory_limit() // len(shares),
                master=(master_host, master_port),
                secret=secret,
                grpc=(settings.triton_host, settings.triton_grpc_port),
                load_seconds=_WAITING_SHARE * settings.load_timeout,
            ).write(folder)

    def start(self) -> None:
        if not self._names:
            return
        self._scratch.check()
        repository = self._scratch.path / _REPOSITORY
        self._triton = Triton(repository, self._settings, self._names, is_sealed=True)
        for name in self._names:
            self._triton.load(name)
        self._probe = _StageProbe(self._triton, self._names, self._patience)

    def fault(self) -> str | None:
        """A refusal is raised, since a restart would not cure it."""
        if not (self._triton and self._probe):
            return None
        if self._probe.refusal:
            raise SetupError(self._probe.refusal)
        self._scratch.check()
        return self._triton.fault() or self._probe.fault

    def drain(self, deadline: float) -> None:
        """Lets the decoder finish its requests, if it is stopping too."""
        if not (self._triton and self._probe):
            return
        self._probe.stop()
        with suppress(TritonError):
            while (seconds := deadline - awake()) > 0:
                reports = [_report(self._triton, name, seconds) for name in self._names]
                if all(not each.is_busy and each.seconds > _IDLE_SECONDS for each in reports):
                    break
                time.sleep(0.1)
        self._triton.stop()

    def kill(self) -> None:
        if self._probe:
            self._probe.stop()
        if self._triton:
            self._triton.kill()


class _StageProbe:
    def __init__(self, triton: Triton, names: list[str], patience: float) -> None:
        self.fault: str | None = None
        self.refusal: str | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(triton, names, patience), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, triton: Triton, names: list[str], patience: float) -> None:
        try:
            while not self._stopped.wait(_SECONDS_BETWEEN_PROBES):
                for name in names:
                    report = _report(triton, name, patience)
                    self.refusal = self.refusal or report.refusal
                    if report.is_busy and report.seconds > patience:
                        self.fault = f"has a stuck stage, {name}"
        except TritonError as error:
            self.fault = f"has a stage that does not answer ({error})"


def _report(triton: Triton, name: str, timeout: float) -> StageReport:
    return StageReport.model_validate_json(triton.call_stage(name, timeout))


def _on_loopback(settings: TritonSettings, port: int) -> TritonSettings:
    closed = dict.fromkeys(["triton_http_host", "triton_http_port", "triton_metrics_port"])
    address = {"triton_host": "127.0.0.1", "triton_grpc_port": port}
    return settings.model_copy(update=closed | address)


def _is_loopback(host: str) -> bool:
    """By its spelling, since a name may not resolve until its machine is up."""
    return host in ("localhost", "::1") or host.startswith("127.")
