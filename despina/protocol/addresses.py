"""Network addresses, written as HOST:PORT."""

import re
from typing import Annotated

from pydantic import AfterValidator

_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def _checked_address(text: str) -> str:
    if not re.fullmatch(r"[^\s/]+:\d{1,5}", text):
        raise ValueError("write it as HOST:PORT, with no scheme, such as 127.0.0.1:8001")
    return text


Address = Annotated[str, AfterValidator(_checked_address)]


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def local_address(host: str, port: int) -> str:
    """How a client on this machine reaches a server that listens on `host`."""
    return f"{bracketed(_LOOPBACK_FOR.get(host, host))}:{port}"
