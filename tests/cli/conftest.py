import shlex

import pytest

from despina.cli.commands import SERVE
from despina.cli.deployment import Deployment
from despina.cli.flags import read_flags
from despina.cli.layers import gather


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """What `despina serve FLAGS` would run, in an empty folder, with these variables."""
    monkeypatch.chdir(tmp_path)

    def deployment_of(flags="", **variables):
        return Deployment.of(gather(SERVE, read_flags(SERVE, shlex.split(flags)), variables))

    return deployment_of
