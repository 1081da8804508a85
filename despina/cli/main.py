"""The `despina` command."""

import logging
import sys
from collections.abc import Sequence

from despina.errors import UsageError, describe_failure


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0 after success or a clean shutdown, 2 for wrong usage, else 1."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        # Imported here, so that Ctrl-C during the imports shows no traceback.
        from despina.cli.actions import perform

        perform(sys.argv[1:] if arguments is None else arguments)
    except UsageError as error:
        return _fail(str(error), status=2)
    except KeyboardInterrupt:
        return _fail("Interrupted.")
    except Exception as error:
        return _fail(describe_failure(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"despina: {message}", file=sys.stderr)
    return status
