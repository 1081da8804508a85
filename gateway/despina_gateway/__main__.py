"""The gateway as a child process. Its parent writes a `Plan` to it, and keeps the pipe open."""

import sys

from despina.errors import SetupError
from despina_gateway.main import run
from despina_gateway.settings import Plan

try:
    run(Plan.model_validate_json(sys.stdin.buffer.readline()), is_child=True)
except SetupError as error:
    sys.exit(str(error))
