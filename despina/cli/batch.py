"""Gives `despina run-batch` its server: the one at `--url`, or one of its own."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pydantic import SecretStr

from despina.cli.deployment import deployment_of
from despina.cli.layers import Given, Values, validate
from despina.clients.batch import command
from despina.clients.batch.server import Endpoint
from despina.clients.batch.settings import BatchSettings
from despina.errors import UsageError
from despina.supervisor.installation import free_ports
from despina.supervisor.restarts import Keeper
from despina.supervisor.scratch import ScratchFolder
from despina.supervisor.serve import drain, running

_CONCURRENCY_WITH_URL = 128


def run_batch(values: Values) -> None:
    settings = validate(BatchSettings, values)
    if settings.url is None:
        key = secrets.token_hex(16)
        settings = settings.model_copy(update={"api_key": SecretStr(key)})
        command.run(settings, _own_server(settings, values, key))
        return
    for name, given in values.items():
        # Variables may be meant for the server itself.
        is_ours = name in (*BatchSettings.model_fields, "model", "log_level")
        if not (is_ours or given.origin.startswith("DESPINA_")):
            raise UsageError(f"{given.origin} cannot change the server at --url. Leave one out.")
    model = str(values["model"].value) if "model" in values else None
    concurrency = settings.max_concurrency or _CONCURRENCY_WITH_URL
    command.run(settings, nullcontext(Endpoint(settings.url, concurrency, model)))


@contextmanager
def _own_server(settings: BatchSettings, values: Values, key: str) -> Iterator[Endpoint]:
    """It takes no port that another server would want, and only we can call it."""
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
