import socket
import ssl

import aiohttp
import pytest
import trustme

from despina.errors import SetupError
from despina_gateway.listening import check_listening, url_of
from despina_gateway.settings import GatewaySettings
from tests.support.gateway import Client, running_gateway


def certificate_of(authority, path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


async def can_list_models(client, context):
    try:
        return (await client.send("GET", "/v1/models", ssl=context)).ok
    except aiohttp.ClientConnectionError:
        return False


async def test_tls_serves_and_takes_up_a_renewed_certificate(gateway, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    path = certificate_of(old, tmp_path / "server.pem")
    async with gateway(ssl_certfile=path, enable_ssl_refresh=True) as client:
        assert await can_list_models(client, trusting(old))
        assert not await can_list_models(client, trusting(new))

        path.write_text("half a renewal")
        assert await can_list_models(client, trusting(old))

        certificate_of(new, path)
        assert await can_list_models(client, trusting(new))
        assert not await can_list_models(client, trusting(old))


async def test_client_certificates_can_be_required(gateway, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    known = trusting(authority)
    authority.issue_cert("client.example").configure_cert(known)
    path = certificate_of(authority, tmp_path / "server.pem")

    async with gateway(
        ssl_certfile=path, ssl_ca_certs=tmp_path / "ca.pem", ssl_cert_reqs=2
    ) as client:
        assert await can_list_models(client, known)
        assert not await can_list_models(client, trusting(authority))


async def test_only_the_listed_ciphers_are_spoken(gateway, tmp_path):
    authority = trustme.CA()
    listed, other = "ECDHE-ECDSA-AES256-GCM-SHA384", "ECDHE-ECDSA-AES128-GCM-SHA256"
    path = certificate_of(authority, tmp_path / "server.pem")

    async with gateway(ssl_certfile=path, ssl_ciphers=listed) as client:
        for cipher in (listed, other):
            context = trusting(authority)
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            context.set_ciphers(cipher)
            assert await can_list_models(client, context) == (cipher == listed)


async def test_a_unix_socket_replaces_a_dead_one_and_is_removed(narrow_server, tmp_path):
    path = tmp_path / "api.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))

    async with running_gateway(narrow_server.grpc_address, uds=path) as settings:
        async with Client(url_of(settings), connector=aiohttp.UnixConnector(str(path))) as client:
            assert await client.text()
        with pytest.raises(SetupError, match="already in use"):
            check_listening(settings)

    assert not path.exists()


def test_a_file_in_the_sockets_place_is_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")

    with pytest.raises(SetupError, match="--uds"):
        check_listening(GatewaySettings(uds=path))
    assert path.read_text() == "mine"


def test_a_busy_port_names_the_flag():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SetupError, match="--port"):
        check_listening(GatewaySettings(port=busy.getsockname()[1]))


def test_a_missing_certificate_is_named(tmp_path):
    with pytest.raises(SetupError, match="absent"):
        check_listening(GatewaySettings(ssl_certfile=tmp_path / "absent.pem"))
