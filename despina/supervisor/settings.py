"""The supervisor's options. Each field is also a flag, a variable and a config key."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, model_validator

from despina.protocol.addresses import local_address
from despina.spellings import MaybePath, Scaled
from despina_gateway.settings import ApiKeys, GatewaySettings, LogLevel

_HTTP_PORT = 8000
#: An option that the gateway reads too is declared there.
_GATEWAYS = GatewaySettings.model_fields


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Logging(Settings):
    log_level: Annotated[LogLevel, _GATEWAYS["log_level"]] = Field()


class Supervision(Logging):
    headless: bool = Field(False, description="Run Triton without the gateway.")
    shutdown_timeout: Annotated[float, _GATEWAYS["shutdown_timeout"]] = Field()
    max_restarts: int = Field(
        5,
        ge=0,
        description="Give up on a process that crashes again after this many restarts "
        "in a row, none of which lasted a minute.",
    )


class Loading(Settings):
    unload_after: float = Field(
        300,
        ge=-1,
        le=10**9,
        description="Idle seconds after which a model that loaded on demand is unloaded; -1 is "
        "never.",
    )
    max_model_memory: Annotated[ByteSize | None, Scaled] = Field(
        None,
        gt=0,
        description="The memory that loaded models may take together, with their KV. Unset: the "
        "machine's or container's.",
    )
    max_loaded_models: Annotated[int | None, _GATEWAYS["max_loaded_models"]] = Field()
    enable_admin_endpoints: Annotated[bool, _GATEWAYS["enable_admin_endpoints"]] = Field()


class Scaling(Settings):
    data_parallel_size: int = Field(
        1, ge=1, le=256, description="Decoders of each model, each on CPUs of its own."
    )
    numa_bind: bool = Field(False, description="Keep each decoder or stage within one NUMA node.")
    pipeline_parallel_size: int = Field(
        1, ge=1, le=64, description="Stages that divide the model's layers, on all nodes together."
    )
    nnodes: int = Field(1, ge=1, description="Machines that run the stages, each as many.")
    node_rank: int = Field(
        0, ge=0, description="This machine's number. Node 0 has the decoder and the gateway."
    )
    master_addr: str = Field(
        "127.0.0.1", min_length=1, description="Node 0's address, where the other nodes join it."
    )
    master_port: int | None = Field(
        None, ge=1, le=65535, description="Its port for that. Unset: 29501."
    )
    pipeline_secret: str | None = Field(
        None,
        min_length=1,
        repr=False,
        description="With it the nodes prove themselves to each other. Unset: the first --api-key.",
    )
    health_port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="With --headless: be a replica, and serve /health and /metrics here.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.pipeline_parallel_size % self.nnodes:
            raise ValueError(
                f"--pipeline-parallel-size must be a multiple of --nnodes {self.nnodes}"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(
                f"--node-rank counts from 0, so it must be below --nnodes {self.nnodes}"
            )
        if self.nnodes == 1 and (
            self.master_port or self.pipeline_secret or self.master_addr != "127.0.0.1"
        ):
            raise ValueError(
                "--master-addr, --master-port and --pipeline-secret need --nnodes 2 or more"
            )
        if self.pipeline_parallel_size > 1 and self.data_parallel_size > 1:
            raise ValueError(
                "--data-parallel-size does not work with --pipeline-parallel-size. Run several "
                "pipelines as replicas behind a proxy"
            )
        if self.node_rank and self.health_port:
            raise ValueError("--health-port is for node 0, which answers for the whole pipeline")
        return self

    @property
    def own_stages(self) -> range:
        """The numbers of the pipeline stages on this machine. Stage 0 is the decoder."""
        count = self.pipeline_parallel_size // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)

    @property
    def num_ranks(self) -> int:
        """The decoders or stages of one model that divide this machine."""
        return self.data_parallel_size * len(self.own_stages)

    @property
    def binds_ranks(self) -> bool:
        return self.num_ranks > 1 or self.numa_bind


class TritonSettings(Settings):
    tritonserver: Annotated[Path | None, MaybePath] = Field(
        None, description="A tritonserver with the Python backend. Unset: the embedded one."
    )
    triton_host: str = Field("127.0.0.1", description="Where Triton's ports listen.")
    triton_grpc_port: int = Field(8001, ge=1, le=65535, description="Triton's gRPC port.")
    triton_http_port: int | None = Field(
        None, ge=1, le=65535, description="Open Triton's HTTP API on this port. Unset: closed."
    )
    triton_http_host: str | None = Field(
        None,
        description="Open it at this address, on port 8000 unless told. Unset: --triton-host.",
    )
    triton_metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Open Triton's metrics on this port. Unset: closed."
    )
    api_key: Annotated[ApiKeys, _GATEWAYS["api_key"]] = Field()
    triton_unrestricted: bool = Field(
        False,
        description="Open Triton's shared memory, trace, logging and model repository APIs. "
        "Whoever reaches Triton can then run code on this machine.",
    )
    triton_verbose: bool = Field(False, description="Show all of Triton's own log.")
    load_timeout: float = Field(
        600,
        gt=0,
        le=86400,
        description="Seconds that Triton may take to start and load its models.",
    )

    @property
    def http_host(self) -> str:
        return self.triton_host if self.triton_http_host is None else self.triton_http_host

    @property
    def http_port(self) -> int | None:
        return self.triton_http_port or (None if self.triton_http_host is None else _HTTP_PORT)

    @property
    def http_address(self) -> str | None:
        return local_address(self.http_host, self.http_port) if self.http_port else None

    @property
    def grpc_address(self) -> str:
        return local_address(self.triton_host, self.triton_grpc_port)

    @property
    def ports(self) -> dict[str, int]:
        """Those that are open, by flag."""
        ports = {
            "--triton-http-port": self.http_port,
            "--triton-grpc-port": self.triton_grpc_port,
            "--triton-metrics-port": self.triton_metrics_port,
        }
        return {flag: port for flag, port in ports.items() if port}
