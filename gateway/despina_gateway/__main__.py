"""The gateway as a child process. Its parent writes a `Plan` to it, and keeps the pipe open."""

import sys
from importlib.util import find_spec, module_from_spec

from despina.errors import SetupError
from despina_gateway.settings import Plan

# Only this package's protobuf modules are used. Running its __init__ would add 11 MB of NumPy.
if spec := find_spec("tritonclient.grpc"):
    sys.modules[spec.name] = module_from_spec(spec)

try:
    from despina_gateway.main import run

    run(Plan.model_validate_json(sys.stdin.buffer.readline()), is_child=True)
except SetupError as error:
    sys.exit(str(error))
