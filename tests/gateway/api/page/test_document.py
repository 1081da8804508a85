import re
import urllib.request

import pytest


@pytest.mark.parametrize("path", ["/", "/llm/"])
def test_the_page_is_whole_and_may_load_nothing_else(pieces_server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(pieces_server.url + path) as response:
        html = response.read().decode()
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none';")
    assert "page/reply" in html
    assert re.findall(r'(?:src|href)="([^"]*)"', html) == ["data:,"]
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", html)
