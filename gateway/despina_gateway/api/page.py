"""GET /, a page to chat in."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web


async def get_page(request: web.Request) -> web.Response:
    """Returns a page to chat in."""
    html, policy = _page()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return web.Response(text=html, content_type="text/html", headers=headers)


@functools.cache
def _page() -> tuple[str, str]:
    """The page with its script and style inside, and a policy that lets nothing else run."""
    html, style, script = (
        (files("despina_gateway.api") / "static" / name).read_text(encoding="utf-8")
        for name in ("index.html", "page.css", "page.js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, policy


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


routes = [web.get("/", get_page)]
