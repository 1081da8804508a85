"""The `despina bench` command."""

import asyncio

from despina.clients.bench.load import measure
from despina.clients.bench.settings import BenchSettings
from despina.errors import SetupError


def run(settings: BenchSettings) -> None:
    report = asyncio.run(measure(settings))
    print(report.model_dump_json(indent=2) if settings.as_json else report)
    if report.errors:
        raise SetupError(f"{len(report.errors)} requests failed. The first: {report.errors[0]}")
