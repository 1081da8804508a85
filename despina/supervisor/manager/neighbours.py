"""A served repository's other models: ensembles, BLS callers, or anything else of its user's."""

import logging
import re
from pathlib import Path

from despina.errors import SetupError, quoted
from despina.supervisor.manager.catalogue import Catalogue
from despina.supervisor.triton import Triton

_MISSING_BACKEND = re.compile(r"unable to find backend library for backend '([^']*)'")

log = logging.getLogger(__name__)


def load_neighbours(triton: Triton, folders: list[Path], catalogue: Catalogue) -> None:
    """Triton runs each as it is. One that fails is named, and stops no other."""
    linked = [model.linked for model in catalogue if model.linked]
    imported = {name for each in linked for name in each.aliases}
    ours = {name for each in linked for name in each.triton_names}
    folders = [folder for folder in folders if folder.name not in ours]
    for folder in folders:  # All of them first, since an ensemble loads its steps.
        if not (link := catalogue.repository / folder.name).exists():
            link.symlink_to(folder)
    for name in (folder.name for folder in folders):
        try:
            triton.load(name)
        except SetupError as error:
            if not (missing := _MISSING_BACKEND.search(str(error))):
                log.error("%s is not served. %s", quoted(name), error)
            elif name not in imported:  # Its decoder runs that graph.
                log.error(
                    "%s is not served, since this Triton has no %s backend. Name one that has "
                    "with --tritonserver.",
                    *map(quoted, (name, missing[1])),
                )
        else:
            log.info("%s is served by Triton, as it is.", quoted(name))
