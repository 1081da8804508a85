"""Where a model comes from and how it is converted. Each field is also a flag of that name."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from despina.protocol.options import JsonText
from despina.spellings import MaybePath, any_case

Quantization = Literal["none", "int8", "int4"]


class SourceSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    quantization: Annotated[Literal["auto", "none", "int8", "int4"], any_case()] = Field(
        "auto", description="auto is int8, but leaves ONNX files and quantised weights as they are."
    )
    convert: Annotated[Literal["auto", "embed", "classify"], any_case(none="auto")] = Field(
        "auto",
        description="Serve any model as an embedding model, or as a classifier or reranker. auto "
        "goes by its files.",
    )
    hf_overrides: Annotated[dict[str, Any], JsonText] | None = Field(
        None, description="Keys as JSON, laid over a checkpoint's config.json."
    )
    revision: str | None = Field(
        None,
        min_length=1,
        description="A hub branch, tag or commit. Unset: the one in the cache, else main.",
    )
    hf_token: SecretStr | None = Field(
        None, description="For gated and private models. Unset: HF_TOKEN, or the saved login."
    )
    download_dir: Path | None = Field(
        None, description="Where hub files are kept. Unset: the Hugging Face cache."
    )
    tokenizer: Annotated[str | None, MaybePath] = Field(
        None,
        min_length=1,
        description="A hub id or folder to take the tokenizer and chat template from.",
    )
    onnx_file: str | None = Field(
        None,
        min_length=1,
        description="The ONNX file to serve, such as onnx/model_q4.onnx, if there are several.",
    )
    logits_model: str | None = Field(
        None,
        min_length=1,
        description="In a Triton repository, the model that returns logits, if there are several.",
    )

    @property
    def access(self) -> "SourceSettings":
        """Those that hold for any other model too."""
        return SourceSettings(hf_token=self.hf_token, download_dir=self.download_dir)
