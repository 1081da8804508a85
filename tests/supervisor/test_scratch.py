import tempfile

import pytest

from despina.errors import SetupError
from despina.supervisor.scratch import ScratchFolder


def test_it_is_private_and_out_of_a_cleaners_way_and_then_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ScratchFolder() as scratch:
        scratch.check()
        assert scratch.path.stat().st_mode & 0o777 == 0o700
        assert not list(tmp_path.iterdir())
    assert not scratch.path.exists()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_folder_that_was_removed_is_not_used(is_replaced):
    with ScratchFolder() as scratch:
        scratch.path.rmdir()
        if is_replaced:
            scratch.path.mkdir()
        with pytest.raises(SetupError, match="was removed"):
            scratch.check()
