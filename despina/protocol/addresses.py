"""Network addresses, written as HOST:PORT, and the gRPC channels to them."""

import re
from typing import Annotated

from pydantic import AfterValidator

#: For a gRPC channel from a decoder to a prefill peer or a pipeline stage.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 2**30),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A proxy in the environment is meant for downloads.
    ("grpc.enable_http_proxy", 0),
)

_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
#: gRPC gives these the same status as some of Triton's own refusals.
_CONNECTION_FAILURE = re.compile(
    r"\b(ipv4|ipv6|unix):|failed to connect|errors? resolving|DNS resolution|Socket closed|recvmsg"
    r"|sendmsg|Connection reset|Broken pipe|End of TCP|GOAWAY|RST_STREAM|Stream removed|http2"
    r"|Cancelling all calls"
)


def _checked_address(text: str) -> str:
    if not re.fullmatch(r"([^\s/]+|unix:/\S+):\d{1,5}", text):
        raise ValueError("write it as HOST:PORT, with no scheme, such as 127.0.0.1:8001")
    return text


Address = Annotated[str, AfterValidator(_checked_address)]


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def local_host(host: str) -> str:
    """How a client on this machine reaches a server that listens on `host`."""
    return _LOOPBACK_FOR.get(host, host)


def local_address(host: str, port: int) -> str:
    return f"{bracketed(local_host(host))}:{port}"


def is_connection_failure(details: str | None) -> bool:
    """Whether a gRPC error has gRPC's own words, which name private addresses and no cure."""
    return bool(_CONNECTION_FAILURE.search(details or ""))
