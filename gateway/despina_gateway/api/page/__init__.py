"""GET /, a page to chat in, and the routes that answer it."""

import base64
import functools
import hashlib
import re
from importlib.resources import files

from aiohttp import web

from despina_gateway.api.page.models import list_models
from despina_gateway.api.page.reply import reply, transcript

#: They are joined into one module, so each comes after those that it imports.
_SCRIPTS = (
    *("dom.js", "trees.js", "storage.js", "drafts.js", "chats.js", "server.js", "models.js"),
    *("attachments.js", "asking.js", "composer.js", "sidebar.js", "turn.js", "main.js"),
)
_IMPORT = re.compile(r"^import .*;$", re.MULTILINE)


async def get_page(request: web.Request) -> web.Response:
    """Returns a page to chat in."""
    html, policy = _page()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "X-DNS-Prefetch-Control": "off",  # Else a link's host is looked up before it is clicked.
    }
    return web.Response(text=html, content_type="text/html", headers=headers)


@functools.cache
def _page() -> tuple[str, str]:
    """The page with its script and style inside, and a policy that lets nothing else run.

    As one response, it needs no key for its parts, and works under any prefix of a proxy's.
    """
    html, style, *scripts = (
        (files(__name__) / "static" / name).read_text(encoding="utf-8")
        for name in ("index.html", "page.css", *_SCRIPTS)
    )
    script = _IMPORT.sub("", "\n".join(scripts))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


routes = [
    web.get("/", get_page),
    web.get("/page/models", list_models),
    web.post("/page/reply", reply),
    web.post("/page/transcript", transcript),
]
