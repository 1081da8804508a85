"""Keeps what Triton's repository held of a model, in case its next version fails."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from despina.convert.versions import mirror
from despina.supervisor.apart import run_apart

#: The folders hold only links and small files.
_copy = partial(shutil.copytree, symlinks=True, dirs_exist_ok=True)


@contextmanager
def saved_models(repository: Path, names: list[str]) -> Iterator[Callable[[], None]]:
    """Yields what puts them back as they are now. A model of the user's is one link, and stays."""
    with TemporaryDirectory(dir=repository.parent) as saved:
        for name in names:
            if (model := repository / name).is_dir() and not model.is_symlink():
                _copy(model, Path(saved, name))
        yield lambda: run_apart(lambda _: mirror(repository, partial(_copy, saved)), "The rollback")
