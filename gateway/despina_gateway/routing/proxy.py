"""What the gateway and its HAProxy have agreed on. The other half is in haproxy.cfg."""

import csv

import aiohttp

from despina_gateway.triton import wire

#: gRPC metadata. Calls with one value go to one replica, as long as that is not overloaded.
AFFINITY = "despina-affinity"
#: gRPC metadata that names the replica for a call.
REPLICA = "despina-replica"

#: What stands for the list of replicas where there is no proxy.
NONE = {"": True}

#: In HAProxy's words, a replica takes requests or is finishing those that it has.
_SERVING, _DRAINING = ("UP",), ("NOLB", "DRAIN")
_TIMEOUT = aiohttp.ClientTimeout(total=4)


async def list_replicas(address: str) -> dict[str, bool]:
    """The living replicas by name, and whether each takes new requests."""
    url = f"http://{address}/replicas;csv"
    try:
        async with aiohttp.request("GET", url, timeout=_TIMEOUT, raise_for_status=True) as response:
            rows = csv.DictReader((await response.text()).splitlines())
            states = {row["svname"]: row["status"] for row in rows if row["svname"] != "BACKEND"}
    except (aiohttp.ClientError, TimeoutError, KeyError) as error:
        raise wire.unavailable(
            "The proxy is away, or does not list its replicas. --behind-proxy needs HAProxy, with "
            "Despina's haproxy.cfg"
        ) from error
    return {
        name: state.startswith(_SERVING)
        for name, state in states.items()
        if state.startswith(_SERVING + _DRAINING)
    }
