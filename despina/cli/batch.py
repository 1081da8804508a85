"""Gives `despina run-batch` its server: the one at `--url`, or one of its own."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pydantic import SecretStr

from despina.cli.commands import ModelChoice
from despina.cli.deployment import deployment_of
from despina.cli.layers import Given, Values, validate
from despina.clients.batch import command
from despina.clients.batch.lines import Models
from despina.clients.batch.server import Endpoint, models_at
from despina.clients.batch.settings import BatchSettings
from despina.convert.contents import triton_models_at
from despina.convert.versions import served_versions
from despina.errors import UsageError
from despina.protocol.model_names import canonical_name
from despina.sources.files import digest
from despina.sources.locate import local_path
from despina.supervisor.deployment import Deployment, ModelSpec
from despina.supervisor.installation import free_ports
from despina.supervisor.restarts import Keeper
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.serve import drain, running

_CONCURRENCY_WITH_URL = 128


def run_batch(values: Values) -> None:
    settings = validate(BatchSettings, values)
    if settings.url is None:
        _run_on_own_server(settings, values)
        return
    for name, given in values.items():
        # Variables may be meant for the server itself.
        is_ours = name in (*BatchSettings.model_fields, "model", "log_level")
        if not (is_ours or given.origin.startswith("DESPINA_")):
            raise UsageError(f"{given.origin} cannot change the server at --url. Leave one out.")
    model, *others = validate(ModelChoice, values).model or [""]
    if others:
        raise UsageError("With --url, name one model, or else each line's own in the file.")
    concurrency = settings.max_concurrency or _CONCURRENCY_WITH_URL
    endpoint = Endpoint(settings.url, concurrency, model or None)
    command.run(settings, models_at(endpoint, settings), nullcontext(endpoint))


def _run_on_own_server(settings: BatchSettings, values: Values) -> None:
    """It takes no port that another server would want, and only we can call it."""
    key = secrets.token_hex(16)
    settings = settings.model_copy(update={"api_key": SecretStr(key)})
    with ScratchFolder() as scratch:
        uds = scratch.path / "gateway"
        fixed = {
            "triton_grpc_port": free_ports(1)[0],
            "uds": uds,
            "api_key": [key],
            "disable_access_log": True,
            "disable_log_stats": True,
        }
        deployment = deployment_of(
            values | {name: Given(value, "run-batch", Path.cwd()) for name, value in fixed.items()}
        )
        specs = deployment.models
        choice = {"name": specs[0].id} | {spec.id: _source_of(spec) for spec in specs}
        models = Models(frozenset(spec.id for spec in specs), choice)
        command.run(settings, models, _own_server(settings, deployment, uds))


def _source_of(spec: ModelSpec) -> str:
    """Differs for another model, another version of a stored one, or other conversion options."""
    options = spec.source.model_dump(exclude={"hf_token", "download_dir"}, exclude_defaults=True)
    if (path := local_path(spec.path)) is None:
        return digest([canonical_name(spec.path), options])
    models = triton_models_at(path)
    versions = [[model.name, each.name] for model in models for each in served_versions(model)]
    return digest([str(path.resolve()), versions, options])


@contextmanager
def _own_server(settings: BatchSettings, deployment: Deployment, uds: Path) -> Iterator[Endpoint]:
    num_seats = sum(model.decoder.max_num_seqs for model in deployment.models)
    num_seats *= deployment.scaling.data_parallel_size
    with running(deployment) as (services, _):
        keepers = [Keeper(each, deployment.supervision.max_restarts) for each in services]

        def look_after() -> None:
            for keeper in keepers:
                keeper.check()

        concurrency = settings.max_concurrency or 2 * num_seats
        yield Endpoint("http://localhost", concurrency, uds=uds, look_after=look_after)
        drain(services, deployment.supervision.shutdown_timeout)
