"""The decoder as a Triton model. `execute` only hands requests over."""

import sys
from typing import Any

from despina.backend.stand_in import start_stand_in
from despina.machine import starting_up
from despina.protocol import tensors

# A worker that runs Python makes the engine's thread wait this long for the GIL after each run.
_GIL_SWITCH_SECONDS = 0.001


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        tensors.declare(config, tensors.INPUTS, tensors.OUTPUTS)
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        # Triton first imports this file in a throwaway process, only to complete the config.
        # Importing the engine there would double the start-up time.
        with starting_up():
            from despina.backend.dispatcher import open_dispatcher
            from despina.protocol.status_line import StatusLine

            start_stand_in()
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            self._dispatcher = open_dispatcher(args)
        self._status_line = StatusLine(args["model_name"], self._dispatcher.status)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._dispatcher.receive(request)

    def finalize(self) -> None:
        self._status_line.close()
        self._dispatcher.close()
