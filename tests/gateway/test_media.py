"""Remote images. Every URL here is that of a server which the test starts on loopback."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from despina_gateway.media import MAX_FETCHED_BYTES, MAX_REDIRECTS
from tests.support.gateway import gateway_client
from tests.support.pictures import as_file, asking, data_url, image_part, noise

CHAT = "/v1/chat/completions"
PICTURE = as_file(noise(30, 20))


class Site:
    def __init__(self):
        self.requests = []
        app = web.Application()
        app.router.add_get("/{page}", self._serve)
        self.server = TestServer(app, host="127.0.0.1")

    @property
    def address(self):
        return f"127.0.0.1:{self.server.port}"

    def url(self, page):
        return f"http://{self.address}/{page}"

    async def _serve(self, request):
        self.requests.append(request)
        match request.match_info["page"]:
            case "picture":
                return web.Response(body=PICTURE, headers={"Set-Cookie": "seen=1"})
            case "padded":
                return web.Response(body=PICTURE.ljust(MAX_FETCHED_BYTES * 2 // 3))
            case "zipped":
                headers = {"Content-Encoding": "gzip"}
                return web.Response(body=gzip.compress(PICTURE), headers=headers)
            case "moved":
                raise web.HTTPFound(request.query.get("to", "moved"))
            case "declared" | "unending" | "silent" as page:
                return await self._stream(request, page)
        raise web.HTTPNotFound(text="A secret")

    async def _stream(self, request, page):
        response = web.StreamResponse()
        response.content_length = 2**40 if page == "declared" else None
        await response.prepare(request)
        for _ in range(2 * MAX_FETCHED_BYTES >> 20 if page == "unending" else 0):
            await response.write(bytes(2**20))
        await asyncio.sleep(60)  # Until the gateway hangs up.
        return response


@asynccontextmanager
async def open_site():
    site = Site()
    async with site.server:
        yield site


@pytest.fixture
async def site():
    async with open_site() as site:
        yield site


@pytest.fixture
async def fetching(vision_server, site):
    domains = [site.address]
    async with gateway_client(vision_server.grpc_address, allowed_media_domains=domains) as client:
        yield client


async def ask(client, *urls, path=CHAT):
    body = {"messages": asking(*map(image_part, urls)), "temperature": 0, "max_tokens": 2}
    response = await client.send("POST", path, json=body | {"logprobs": path == CHAT or None})
    return response.status, await response.json()


async def refusal(client, *urls):
    status, reply = await ask(client, *urls)
    assert status == 400, reply
    return reply["error"]["message"]


async def test_nothing_is_fetched_unless_its_host_is_named(vision_server, site):
    async with gateway_client(vision_server.grpc_address) as client:
        assert "--allowed-media-domains" in await refusal(client, site.url("picture"))
    assert not site.requests


@pytest.mark.parametrize("page", ["picture", "moved?to=/picture"])
async def test_a_fetched_picture_is_read_like_one_that_was_sent(fetching, site, page):
    _, sent = await ask(fetching, data_url(PICTURE))
    _, fetched = await ask(fetching, site.url(page))
    assert fetched["choices"] == sent["choices"]
    _, tokens = await ask(fetching, site.url(page), path="/tokenize")
    assert tokens["count"] == sent["usage"]["prompt_tokens"]
    assert not any(request.cookies for request in site.requests)


async def test_a_bare_host_allows_its_every_port_but_no_other_name_for_it(vision_server, site):
    domains = "LOCALHOST"
    async with gateway_client(vision_server.grpc_address, allowed_media_domains=domains) as client:
        by_name = site.url("picture").replace("127.0.0.1", "localhost")
        assert (await ask(client, by_name))[0] == 200
        assert "'127.0.0.1', which is not" in await refusal(client, site.url("picture"))


async def test_a_redirect_cannot_leave_the_allowed_hosts(fetching, site):
    async with open_site() as other:
        for target in (other.url("picture"), f"//{other.address}/picture"):
            assert "redirects to" in await refusal(fetching, site.url(f"moved?to={target}"))
        disguised = f"http://{site.address}@{other.address}/picture"
        assert "no user name" in await refusal(fetching, disguised)
    assert not other.requests


async def test_redirects_end(fetching, site):
    assert "redirects more than" in await refusal(fetching, site.url("moved"))
    assert len(site.requests) == 1 + MAX_REDIRECTS


async def test_only_http_urls_are_fetched(fetching, site, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(PICTURE)
    malformed = [site.url("x" * 9000), f"http://[{site.address}", f"{site.url('')[:-1]}000000", ""]
    for url in [path.as_uri(), str(path), f"ftp://{site.address}/picture", *malformed]:
        assert "must be a data URL" in await refusal(fetching, url)
    assert not site.requests
    assert "must be a data URL" in await refusal(fetching, site.url(f"moved?to={path.as_uri()}"))


@pytest.mark.parametrize("pages", [["declared"], ["unending"], ["padded", "padded"]])
async def test_a_requests_images_have_a_size_limit(fetching, site, pages):
    assert "bytes" in await refusal(fetching, *map(site.url, pages))


async def test_a_body_is_never_inflated(fetching, site):
    assert "damaged" in await refusal(fetching, site.url("zipped"))


async def test_a_silent_host_is_given_up_on(vision_server, site):
    settings = {"allowed_media_domains": [site.address], "media_fetch_timeout": 0.2}
    async with gateway_client(vision_server.grpc_address, **settings) as client:
        assert "within 0.2 seconds" in await refusal(client, site.url("silent"))


async def test_a_hosts_failure_is_the_requests_error(fetching, site):
    message = await refusal(fetching, site.url("missing"))
    assert "404" in message
    assert "secret" not in message
    without_tls = site.url("picture").replace("http:", "https:")
    assert "could not be fetched" in await refusal(fetching, without_tls)


async def test_too_many_images_are_refused_before_any_is_fetched(fetching, site):
    assert "--limit-mm-per-prompt" in await refusal(fetching, *[site.url("picture")] * 5)
    assert not site.requests
