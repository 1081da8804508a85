"""From a hub id or a folder to a Triton model repository, without PyTorch."""

from despina.convert.drafters import prepare_drafter
from despina.convert.prepare import default_model_id, prepare, prepare_decoder, write_repository
from despina.convert.repository import PreparedModel, link_model
from despina.sources.settings import SourceSettings

__all__ = [
    "PreparedModel",
    "SourceSettings",
    "default_model_id",
    "link_model",
    "prepare",
    "prepare_decoder",
    "prepare_drafter",
    "write_repository",
]
