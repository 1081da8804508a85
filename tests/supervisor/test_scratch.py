import shutil

import pytest

from despina.errors import SetupError
from despina.supervisor.scratch import ScratchFolder


@pytest.fixture
def scratch():
    with ScratchFolder() as scratch:
        (scratch.path / "model").mkdir()
        (scratch.path / "model/config").write_text("text")
        (scratch.path / "model/link").symlink_to("/absent")
        scratch.remember()
        yield scratch
    scratch.repair()  # As when the server is stopped while Triton waits to be restarted.
    assert not scratch.path.exists()


@pytest.mark.parametrize("removed", [".", "model"])
def test_what_was_removed_is_put_back_in_private(scratch, removed):
    shutil.rmtree(scratch.path / removed)
    scratch.repair()
    assert (scratch.path / "model/config").read_text() == "text"
    assert str((scratch.path / "model/link").readlink()) == "/absent"
    assert scratch.path.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_was_replaced_is_not_used(scratch, tmp_path):
    shutil.rmtree(scratch.path)
    scratch.path.symlink_to(tmp_path)
    with pytest.raises(SetupError, match="replaced the folder"):
        scratch.repair()
    assert not list(tmp_path.iterdir())
