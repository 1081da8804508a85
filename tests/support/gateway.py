"""More gateways in front of a Triton that is already running, and an async client for them."""

import asyncio
import json
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from despina_gateway import listening, server
from despina_gateway.settings import GatewaySettings, Plan
from tests.support.ports import free_ports
from tests.support.server import DESPINA, PATIENCE

#: On a model with a long context, a reply that takes minutes.
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}


async def eventually(condition):
    """Returns the first true value of `await condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"Still false: {condition}"
        await asyncio.sleep(0.02)
    return value


def completion(**fields):
    return {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0} | fields


async def last_event(stream):
    """Reads a stream to its end."""
    lines = (await stream.read()).decode().splitlines()
    return json.loads([line for line in lines if line.startswith("data: {")][-1][len("data: ") :])


class Client:
    def __init__(self, url, **options):
        self.url = url
        self.http = aiohttp.ClientSession(url, **options)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    async def send(self, method, path, **options):
        """A response whose body has been read."""
        response = await self.http.request(method, path, **options)
        await response.read()
        return response

    async def get(self, path):
        response = await self.send("GET", path)
        assert response.status == 200, await response.text()
        return await response.json()

    async def post(self, headers=None, **fields):
        return await self.send(
            "POST", "/v1/completions", json=completion(**fields), headers=headers
        )

    async def complete(self, headers=None, **fields):
        response = await self.post(headers, **fields)
        assert response.status == 200, await response.text()
        return await response.json()

    async def text(self, **fields):
        return (await self.complete(**fields))["choices"][0]["text"]

    async def stream(self, headers=None, **fields):
        """An accepted stream. Closing it is a client that leaves."""
        body = completion(stream=True, **fields)
        response = await self.http.post("/v1/completions", json=body, headers=headers)
        assert response.status == 200, await response.text()
        return response

    async def metrics(self):
        """All samples."""
        text = await (await self.send("GET", "/metrics")).text()
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    async def metric(self, name, **labels):
        samples = await self.metrics()
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def wait_for_status(self, **wanted):
        async def has_them():
            return wanted.items() <= (await self.get("/v1/status")).items()

        await eventually(has_them)

    async def wait_for_health(self, status=200):
        async def has_it():
            try:
                return (await self.send("GET", "/health")).status == status
            except aiohttp.ClientConnectionError:
                return False

        await eventually(has_it)


@asynccontextmanager
async def running_gateway(triton_url, **settings):
    """Serves in this process, which spares each test the imports. Yields its settings."""
    settings = GatewaySettings(triton_url=triton_url, port=free_ports(1)[0], **settings)
    sockets, stop = listening.open_sockets(settings), asyncio.Event()
    serving = asyncio.create_task(server.serve(Plan(settings=settings), sockets, stop))
    try:
        yield settings
    finally:
        stop.set()
        await serving
        listening.close_sockets(settings, sockets)


@asynccontextmanager
async def gateway_client(triton_url, **settings):
    async with (
        running_gateway(triton_url, **settings) as running,
        Client(listening.url_of(running)) as client,
    ):
        yield client


@contextmanager
def gateway_command(triton_url, *flags):
    """Runs `despina gateway`. Yields the process and its URL."""
    (port,) = free_ports(1)
    command = [DESPINA, "gateway", "--triton-url", triton_url, "--port", port, *flags]
    with subprocess.Popen(map(str, command)) as process:
        try:
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
