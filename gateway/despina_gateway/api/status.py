"""How the server is: for a probe, a router and Prometheus."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from despina.telemetry.metrics import kv_usage
from despina_gateway.state import METRICS, REGISTRY, SESSIONS, SETTINGS


async def get_health(request: web.Request) -> web.Response:
    """200 only when a request could be served now. It needs no key, so it names no model."""
    if (await request.app[REGISTRY].read()).problem:
        return web.json_response({"status": "unavailable"}, status=503)
    return web.json_response({"status": "ok"})


async def get_status(request: web.Request) -> web.Response:
    """This server's health and load, over all its loaded models."""
    reading = await request.app[REGISTRY].read()
    statuses = reading.statuses.values()
    cards = [model.card for model in request.app[REGISTRY].models]
    num_running = sum(status.num_running for status in statuses)
    num_waiting = sum(status.num_waiting for status in statuses)
    return web.json_response(
        {
            "node_id": request.app[SETTINGS].node_id,
            "healthy": reading.problem is None,
            "problem": reading.problem,
            "model_problems": {card.id: card.problem for card in cards if card.problem},
            "loaded_models": list(dict.fromkeys(place.model_id for place in reading.statuses)),
            "decoders": [place.name for place in reading.statuses],
            "queue_depth": num_running + num_waiting,
            "num_running": num_running,
            "num_waiting": num_waiting,
            "active_sessions": len(request.app[SESSIONS]),
            "kv_usage": kv_usage(statuses),
            "kv_blocks_used": sum(status.num_used_blocks for status in statuses),
            "kv_blocks_total": sum(status.num_blocks for status in statuses),
            "state_bytes": sum(status.state_bytes for status in statuses),
            "snapshot_bytes": sum(status.snapshot_bytes for status in statuses),
            "is_sleeping": any(status.is_sleeping for status in statuses),
            "tokens_per_second": sum(status.tokens_per_second for status in statuses),
            "batch_utilization": max((s.batch_utilization for s in statuses), default=0.0),
        }
    )


async def get_load(request: web.Request) -> web.Response:
    """The number of requests that are running or waiting, under vLLM's name."""
    statuses = (await request.app[REGISTRY].read()).statuses.values()
    return web.json_response({"server_load": sum(s.num_running + s.num_waiting for s in statuses)})


async def get_metrics(request: web.Request) -> web.Response:
    """Prometheus metrics."""
    body = request.app[METRICS].render(await request.app[REGISTRY].read())
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


routes = [
    web.get("/health", get_health),
    web.get("/v1/status", get_status),
    web.get("/load", get_load),
    web.get("/metrics", get_metrics),
]
