"""A batch's settings. Each field is also a flag."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, SecretStr


class BatchSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    input_file: Path = Field(description="The requests, one on each line. Also -i.")
    output_file: Path = Field(description="The answers. Those already in it are kept. Also -o.")
    url: str | None = Field(
        None, pattern="^https?://.", description="A running server. Unset: MODEL is started."
    )
    api_key: SecretStr | None = Field(None, description="That server's key, if it has one.")
    max_concurrency: int | None = Field(
        None,
        ge=1,
        le=16384,
        description="Requests in flight. Unset: twice --max-num-seqs for each rank, or 128 with "
        "--url.",
    )
    retry_timeout: float = Field(
        120, ge=0, description="Seconds for which a request waits for a server that is away."
    )
