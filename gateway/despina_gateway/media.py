"""Fetches a request's remote images, from allowed hosts only, and hands them on as data URLs."""

import asyncio
import base64
from http import HTTPStatus

import aiohttp
from yarl import URL

from despina.errors import RequestError, invalid, quoted
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_REQUEST_BYTES
from despina.protocol.messages import Image
from despina.protocol.replies import Description
from despina_gateway.settings import GatewaySettings

#: For all of a request's images together: as much as it could have brought in base64.
MAX_FETCHED_BYTES = MAX_REQUEST_BYTES * 3 // 4
MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_URL_LENGTH = 8192


async def fetch_images(
    request: GenerationRequest, description: Description, settings: GatewaySettings
) -> None:
    """Rewrites the request's own images. Nothing is fetched for one that is sure to be refused."""
    images = [each for each in request.all_images if each.kind != "document"]
    description.check_media(images)
    remote = [(image, image.url) for image in images if image.url and not _is_data(image.url)]
    if not remote:
        return
    allowed = settings.allowed_media_domains
    urls = [(image, _allowed_url(text, allowed)) for image, text in remote]
    try:
        async with asyncio.timeout(settings.media_fetch_timeout):
            await _fetch_all(urls, allowed)
    except TimeoutError:
        raise _refusal(
            f"The images did not arrive within {settings.media_fetch_timeout:g} seconds. Send "
            "them as data URLs, or raise --media-fetch-timeout."
        ) from None


async def _fetch_all(urls: list[tuple[Image, URL]], allowed: list[str]) -> None:
    room = MAX_FETCHED_BYTES
    # A session of its own, so that no cookie or connection passes between callers.
    headers = {"Accept": "image/*, video/*, audio/*", "Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
        for image, url in urls:
            try:
                data = await _download(session, url, allowed, room)
            except (aiohttp.ClientError, UnicodeError) as error:
                raise _refusal(
                    f"An image could not be fetched from {quoted(url.host or '')} "
                    f"({type(error).__name__}). Check its URL."
                ) from error
            room -= len(data)
            image.url = f"data:;base64,{base64.b64encode(data).decode()}"


async def _download(
    session: aiohttp.ClientSession, url: URL, allowed: list[str], max_bytes: int
) -> bytearray:
    for _ in range(MAX_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status == HTTPStatus.OK:
                return await _read(response, max_bytes)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise _refusal(
                    f"{quoted(url.host or '')} answered an image's URL with the status "
                    f"{response.status}. Check the URL."
                )
            url = _allowed_url(response.headers["Location"], allowed, base=url)
    raise _refusal(f"An image's URL redirects more than {MAX_REDIRECTS} times. Give the last one.")


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytearray:
    data = bytearray()
    while max(len(data), response.content_length or 0) <= max_bytes:
        if not (chunk := await response.content.readany()):
            return data
        data += chunk
    raise _refusal(f"The images come to more than {MAX_FETCHED_BYTES:,} bytes. Send smaller ones.")


def _allowed_url(text: str, allowed: list[str], base: URL | None = None) -> URL:
    """The very object that was checked is fetched, so no second parser can read it otherwise."""
    try:
        url = URL(text[: _MAX_URL_LENGTH + 1].strip())
        url = base.join(url) if base else url
        host = url.host if len(text) <= _MAX_URL_LENGTH else None
    except ValueError:
        url, host = URL(), None
    if not host or url.scheme not in ("http", "https") or url.user or url.password:
        raise _refusal(
            "An image's URL must be a data URL, or an http or https URL that has no user name "
            f"and at most {_MAX_URL_LENGTH:,} characters."
        )
    names = {host, url.raw_host}
    names |= {f"{name}:{url.port}" for name in (host, url.host_subcomponent)}
    if names.isdisjoint(entry.lower() for entry in allowed):
        raise _refusal(
            f"An image's URL {'redirects' if base else 'points'} to {quoted(host)}, which is not "
            "in --allowed-media-domains. Send the image as a data URL."
        )
    return url


def _is_data(url: str) -> bool:
    return url.lstrip()[:5].lower() == "data:"


def _refusal(message: str) -> RequestError:
    return invalid(message, "messages")
