"""Turns whatever stopped a start-up into one message."""

import errno
import logging

from despina.errors import SetupError, quoted

log = logging.getLogger(__name__)


def describe_failure(error: Exception) -> str:
    log.debug("The failure in full:", exc_info=error)
    match error:
        case SetupError():
            return str(error)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            where = f" while writing {error.filename}" if error.filename else ""
            return (
                f"The disk filled up{where}. Free some space, or point DESPINA_CACHE_DIR and "
                "TMPDIR at another disk."
            )
        case OSError() if error.filename:
            return f"Cannot use {error.filename}: {error.strerror}."
        case MemoryError():
            return "The machine ran out of memory. Choose a smaller model."
        case _:
            return f"Unexpected {error!r}. --log-level debug shows where it came from."


def report_broken(problems: dict[str, str], num_models: int, needs_all: bool = False) -> None:
    """A broken model stops the server only if no other is left. `problems` is by model id."""
    reasons = "".join(f"\n  {model_id}: {problem}" for model_id, problem in problems.items())
    if needs_all and 0 < len(problems) < num_models:
        raise SetupError(f"A replica must serve all of its models.{reasons}")
    if len(problems) < num_models:
        for model_id, problem in problems.items():
            log.error("%s is not served. %s", quoted(model_id), problem)
    elif num_models == 1:
        raise SetupError(*problems.values())
    else:
        raise SetupError(f"None of the models can be served.{reasons}")
