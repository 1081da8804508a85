"""What every client needs to reach a server. Each field is also a flag."""

from pydantic import BaseModel, ConfigDict, Field, SecretStr


class ClientSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True)

    url: str = Field(
        "http://127.0.0.1:8080", pattern="^https?://.", description="The server, /v1 or not."
    )
    model: str | None = Field(None, description="Unset: the first that the server lists.")
    api_key: SecretStr | None = Field(None, description="The server's key, if it has one.")

    @property
    def api_url(self) -> str:
        return f"{root_of(self.url)}/v1"


def root_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def authorization(api_key: SecretStr | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key.get_secret_value()}"} if api_key else {}
