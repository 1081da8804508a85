"""One file for each family of models. A subclass of `Family` in this folder is found by itself."""

import importlib
import pkgutil
from collections.abc import Iterator

from despina.models.family import Family


def _families() -> Iterator[type[Family]]:
    for file in pkgutil.iter_modules(__path__):
        for each in vars(importlib.import_module(f"{__name__}.{file.name}")).values():
            if isinstance(each, type) and issubclass(each, Family) and "model_type" in vars(each):
                yield each


#: By `model_type`.
FAMILIES = {family.model_type: family for family in _families()}
#: By the `model_type` of a multimodal checkpoint, the family of a `text_config` that names none.
WRAPPERS = {name: each for each in FAMILIES.values() for name in vars(each).get("wrappers", ())}
