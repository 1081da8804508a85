"""Triton's addresses, checked before anything slow begins."""

import errno
import ipaddress
import socket

from despina.errors import SetupError, quoted


def check_port(host: str, port: int, flag: str, host_flag: str = "--triton-host") -> None:
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            cause = f"Port {port} is in use. Stop what uses it, or choose another"
        elif code == errno.EACCES:
            cause = f"Port {port} needs privileges. Choose one above 1023"
        else:
            raise SetupError(
                f"{quoted(host)} is not an address of this machine. Choose one with "
                f"{host_flag}, such as 127.0.0.1 or 0.0.0.0."
            ) from error
        raise SetupError(f"{cause} with {flag}.") from error


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
