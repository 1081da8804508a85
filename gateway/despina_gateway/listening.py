"""The gateway's sockets and TLS. The launcher imports this, so it imports nothing heavy."""

import errno
import logging
import socket
import ssl
from pathlib import Path

from despina.errors import SetupError
from despina.protocol.addresses import local_address
from despina_gateway.settings import GatewaySettings

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def url_of(settings: GatewaySettings) -> str:
    """The base URL for a client on this machine. With `--uds`, its host is only a placeholder."""
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.uds:
        return f"{scheme}://localhost"
    return f"{scheme}://{local_address(settings.host, settings.port)}"


def check_listening(settings: GatewaySettings) -> None:
    """Raises the `SetupError` that starting the gateway would, before anything slow is begun."""
    tls_context(settings)
    close_sockets(settings, open_sockets(settings))


def open_sockets(settings: GatewaySettings) -> list[socket.socket]:
    place = settings.uds or f"{settings.host}:{settings.port}"
    try:
        if settings.uds:
            return [open_unix_socket(settings.uds)]
        found = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        return _open_tcp_sockets({(family, address[:2]) for family, _, _, _, address in found})
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            flag = "--uds" if settings.uds else "--port"
            message = f"{place} is already in use. Stop what uses it, or choose another {flag}."
            raise SetupError(message) from error
        raise SetupError(f"Cannot listen on {place}: {error}") from error


def close_sockets(settings: GatewaySettings, sockets: list[socket.socket]) -> None:
    for listener in sockets:
        listener.close()
    if settings.uds:
        settings.uds.unlink(missing_ok=True)


def _open_tcp_sockets(
    addresses: set[tuple[socket.AddressFamily, tuple[object, ...]]],
) -> list[socket.socket]:
    """`localhost` may have an IPv6 address on a machine without IPv6, which is then left out."""
    sockets = []
    for number, (family, address) in enumerate(addresses, start=1):
        try:
            sockets.append(socket.create_server(address, family=family, backlog=_BACKLOG))
        except OSError as error:
            is_last_hope = number == len(addresses) and not sockets
            if is_last_hope or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return sockets


def open_unix_socket(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # Left by a killed process.
                path.unlink()
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)


def tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    try:
        context = _load_tls(settings)
    except OSError as error:
        raise SetupError(
            f"Cannot set up TLS from {settings.ssl_certfile}: {error}. Check the --ssl options: "
            "the files must be PEM, and the key must be the certificate's and have no password."
        ) from error
    if settings.enable_ssl_refresh:
        context.sni_callback = _Refresher(settings, context).use_latest
    return context


def _load_tls(settings: GatewaySettings) -> ssl.SSLContext:
    assert settings.ssl_certfile
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The empty password keeps OpenSSL from asking the terminal for one.
    context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if settings.ssl_ca_certs:
        context.load_verify_locations(settings.ssl_ca_certs)
    if settings.ssl_ciphers:
        context.set_ciphers(settings.ssl_ciphers)
    return context


class _Refresher:
    """Looks at the TLS files at each handshake. A half-written renewal leaves the old in use."""

    def __init__(self, settings: GatewaySettings, context: ssl.SSLContext) -> None:
        self._settings = settings
        self._context = context
        self._versions = self._file_versions()

    def use_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        try:
            if (versions := self._file_versions()) != self._versions:
                self._versions = versions
                self._context = _load_tls(self._settings)
        except OSError as error:
            logger.warning("Keeping the old TLS certificate, as the new one is bad: %s", error)
        connection.context = self._context

    def _file_versions(self) -> list[tuple[int, int]]:
        settings = self._settings
        paths = (settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs)
        return [(path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path]
