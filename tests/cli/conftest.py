import shlex

import pytest

from despina.cli.deployment import deployment_of
from despina.cli.flags import parse


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """What `despina serve FLAGS` would run, in an empty folder, with these variables."""
    monkeypatch.chdir(tmp_path)

    def read(flags="", **variables):
        return deployment_of(parse(["serve", *shlex.split(flags)], variables)[1])

    return read
