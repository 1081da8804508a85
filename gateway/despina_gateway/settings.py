"""The gateway's settings. Each field is also a flag, a variable and a config key of that name.

The command line imports this module, so it imports nothing heavy.
"""

import socket
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from despina.protocol.addresses import Address
from despina.settings import DecoderSettings
from despina.spellings import Scaled, any_case, listed, split_words

#: Where prometheus_client keeps the metrics that several processes share.
METRICS_DIR_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def _as_prefix(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


def _as_origin(text: str) -> str:
    """As a browser writes it, though it was copied from the address bar."""
    return text.lower().removesuffix("/") if not text.endswith("//") else text


LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Words = Annotated[list[str], BeforeValidator(split_words)]
Origins = Annotated[list[Annotated[str, AfterValidator(_as_origin)]], BeforeValidator(split_words)]
ApiKeys = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)]
PathPrefix = Annotated[str, Field(pattern=r"^[A-Za-z0-9._~/-]*$"), AfterValidator(_as_prefix)]


class GatewaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    # Listening
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8080, ge=1, le=65535, description="The port to listen on.")
    uds: Path | None = Field(None, description="A Unix socket to listen on, in place of the port.")
    root_path: PathPrefix = Field(
        "", description="A proxy's path prefix. Every route answers with it and without it."
    )
    api_server_count: int = Field(1, ge=1, le=64, description="Gateway processes on the one port.")
    shutdown_timeout: float = Field(
        30, ge=0, description="Seconds that requests get to finish after SIGTERM."
    )
    stalled_reader_timeout: float = Field(
        60, gt=0, description="Seconds after which a client that reads nothing is disconnected."
    )
    keep_alive_timeout: float = Field(
        75, gt=0, description="Seconds after which a connection with no request is closed."
    )

    # Triton and its models
    triton_url: Address = Field(
        "127.0.0.1:8001", description="Triton's gRPC address, as HOST:PORT."
    )
    heartbeat_timeout: float = Field(
        6, ge=2, description="Seconds of silence after which a decoder counts as dead."
    )
    behind_proxy: bool = Field(
        False, description="--triton-url is HAProxy with Despina's config, in front of replicas."
    )
    max_failovers: int = Field(
        1, ge=0, le=8, description="Times that a request may move on from a rank or replica."
    )
    failover_timeout: float = Field(
        30, ge=0, le=3600, description="Seconds that such a request waits for another decoder."
    )
    max_loaded_models: int | None = Field(
        None, ge=1, description="Above this, the least recently used idle model is unloaded."
    )
    max_sessions: Annotated[int, DecoderSettings.model_fields["max_sessions"]] = Field()

    # Routes
    node_id: str = Field(
        default_factory=socket.gethostname,
        description="This server's name in /v1/status. Unset: the host name.",
    )
    enable_admin_endpoints: bool = Field(
        False, description="Serve /v1/admin/models, /api/pull and /api/delete."
    )
    enable_debug_endpoints: bool = Field(False, description="Serve /v1/debug.")
    enable_sleep_mode: Annotated[bool, DecoderSettings.model_fields["enable_sleep_mode"]] = Field()
    sse_keepalive_interval: float = Field(
        15, ge=0, description="Seconds of silence before a stream gets a keep-alive; 0 is never."
    )
    max_stored_responses: int = Field(
        1024, ge=0, description="Responses kept for `previous_response_id`; the oldest go first."
    )
    max_stored_response_bytes: Annotated[ByteSize, Scaled] = Field(
        ByteSize(64 * 2**20), description="The most room that stored responses may take."
    )
    response_store: Path | None = Field(
        None, description="An SQLite file in which responses outlive the gateway. Unset: memory."
    )

    # Security
    api_key: ApiKeys = Field([], repr=False, description="Keys, one of which a request must bring.")
    ssl_certfile: Path | None = Field(None, description="Serve TLS with this PEM certificate.")
    ssl_keyfile: Path | None = Field(None, description="Its key, unless the same file holds it.")
    ssl_ca_certs: Path | None = Field(None, description="The CAs that sign client certificates.")
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="Client certificates: 0 none, 1 optional, 2 required."
    )
    ssl_ciphers: str | None = Field(None, description="An OpenSSL cipher list for TLS 1.2.")
    enable_ssl_refresh: bool = Field(False, description="Reload the TLS files when they change.")
    allowed_origins: Origins = Field([], description="Origins that browsers may call from, or *.")
    allowed_methods: Words = Field(["*"], description="Methods that those origins may use.")
    allowed_headers: Words = Field(["*"], description="Headers that those origins may send.")
    allow_credentials: bool = Field(False, description="Let those origins send credentials.")

    # Images
    allowed_media_domains: Words = Field(
        [], description="Hosts, or HOST:PORT, from which image URLs are fetched. Unset: none."
    )
    media_fetch_timeout: float = Field(10, gt=0, description="Seconds to fetch a request's images.")

    # Logs and traces
    log_level: Annotated[LogLevel, any_case(trace="debug")] = Field(
        "info", description="The least severe message that is logged."
    )
    log_config_file: Path | None = Field(
        None, description="The gateway's logging, as JSON for Python's logging.config.dictConfig."
    )
    log_error_stack: bool = Field(False, description="Log a traceback for every failed request.")
    disable_access_log: Annotated[bool, DecoderSettings.model_fields["disable_access_log"]] = (
        Field()
    )
    disable_access_log_for_endpoints: Words = Field(
        ["/health", "/metrics"], description="Paths to leave out of the access log."
    )
    enable_log_requests: bool = Field(False, description="Log each request's prompt and options.")
    enable_log_outputs: bool = Field(False, description="Log each reply's text.")
    enable_log_deltas: bool = Field(False, description="Log each piece of a reply as it comes.")
    max_log_len: int | None = Field(
        None, ge=0, description="Most characters or token ids of one logged text. Unset: all."
    )
    disable_log_stats: bool = Field(False, description="Log no periodic load summary.")
    log_stats_interval: float = Field(10, gt=0, description="Seconds between load summaries.")
    otlp_traces_endpoint: Annotated[
        str | None, DecoderSettings.model_fields["otlp_traces_endpoint"]
    ] = Field()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        tls_options = (self.ssl_keyfile, self.ssl_ciphers, self.enable_ssl_refresh)
        if not self.ssl_certfile and (any(tls_options) or self.ssl_cert_reqs):
            raise ValueError("the --ssl options need --ssl-certfile")
        if bool(self.ssl_ca_certs) != bool(self.ssl_cert_reqs):
            raise ValueError("--ssl-ca-certs and --ssl-cert-reqs 1 or 2 need each other")
        if self.allow_credentials and "*" in self.allowed_origins:
            raise ValueError("--allow-credentials needs --allowed-origins to name each origin")
        if self.behind_proxy and (self.max_loaded_models or self.enable_admin_endpoints):
            raise ValueError(
                "--max-loaded-models and --enable-admin-endpoints cannot go with --behind-proxy, "
                "since every replica serves the same fixed models"
            )
        return self


class Worker(BaseModel):
    """What one of several gateway processes is given by their parent."""

    socket_fds: list[int]
    primary_socket: Path = Field(description="Where the first process listens to the others.")
    primary_fd: int | None = Field(description="That socket, for the first process alone.")


class Plan(BaseModel):
    """All that a gateway process needs. It travels on standard input, since it holds the keys."""

    settings: GatewaySettings
    worker: Worker | None = None

    @property
    def is_primary(self) -> bool:
        return self.worker is None or self.worker.primary_fd is not None

    def as_line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"
