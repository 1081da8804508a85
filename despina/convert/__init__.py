"""From a hub id or a folder to a Triton model repository, without PyTorch."""

from despina.convert.pipeline import default_model_id, prepare, prepare_decoder, write_repository
from despina.convert.repository import PreparedModel, stamp
from despina.sources.settings import SourceSettings

__all__ = [
    "PreparedModel",
    "SourceSettings",
    "default_model_id",
    "prepare",
    "prepare_decoder",
    "stamp",
    "write_repository",
]
