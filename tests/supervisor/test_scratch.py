import fcntl
import os

import pytest

from despina.errors import SetupError
from despina.supervisor.scratch import ScratchFolder


def test_it_is_private_and_locked_against_systemds_cleaner_and_then_goes():
    with ScratchFolder() as scratch:
        scratch.check()
        assert scratch.path.stat().st_mode & 0o777 == 0o700
        cleaner = os.open(scratch.path, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(cleaner, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As systemd-tmpfiles tries.
        os.close(cleaner)
    assert not scratch.path.exists()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_folder_that_was_removed_is_not_used(is_replaced):
    with ScratchFolder() as scratch:
        scratch.path.rmdir()
        if is_replaced:
            scratch.path.mkdir()
        with pytest.raises(SetupError, match=r"was removed .* TMPDIR"):
            scratch.check()
