"""Sends this package's log records to Triton's log."""

import logging

import triton_python_backend_utils as pb_utils


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(self.format(record))
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(self.format(record))
        else:
            pb_utils.Logger.log_info(self.format(record))


def forward_logs() -> None:
    logger = logging.getLogger("despina")
    logger.handlers = [_TritonHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
