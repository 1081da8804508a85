"""The load generator's settings. Each field is also a flag."""

from typing import Annotated, Any, Literal

from pydantic import Field

from despina.clients.settings import ClientSettings
from despina.protocol.options import JsonText


class BenchSettings(ClientSettings):
    endpoint: Literal["completions", "chat"] = Field(
        "completions", description="The route to call. A chat's template adds to the prompt."
    )
    streams: int = Field(16, ge=1, le=1024, description="Requests in flight at once.")
    requests: int | None = Field(
        None, ge=1, le=100_000, description="Requests in all. Unset: one for each stream."
    )
    input_tokens: int = Field(
        256, ge=1, le=2**18, description="A prompt's length, in words that are one token each."
    )
    output_tokens: int = Field(128, ge=1, le=2**16, description="A reply's length; EOS is ignored.")
    temperature: float = Field(
        1.0, ge=0, le=100, description="Greedy replies fall into loops, which drafts speed up."
    )
    seed: int | None = Field(
        None, ge=0, description="Fixes prompts and draws. Unset: new ones, which no cache holds."
    )
    extra_body: Annotated[dict[str, Any], JsonText] = Field(
        {}, description="More fields for each request, as JSON."
    )
    warmup: bool = Field(True, description="Send one short request first, and leave it out.")
    timeout: float = Field(600, gt=0, description="Seconds after which the run is given up.")
    as_json: bool = Field(False, alias="json", description="Print the report as JSON.")

    @property
    def num_requests(self) -> int:
        return self.requests or self.streams
