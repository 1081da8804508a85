"""All that `despina serve` was asked for, checked before anything starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from despina.cli import commands
from despina.cli.models import ModelSpec, list_models
from despina.cli.options import options_of
from despina.cli.settings import Scaling, Supervision
from despina.cli.values import Given, UsageError, Values, validate
from despina.formats.manifest import ModelKind
from despina.supervisor.ranks import check_ranks
from despina.supervisor.triton import TritonSettings
from despina_gateway.settings import GatewaySettings


@dataclass(frozen=True)
class Deployment:
    models: list[ModelSpec]
    triton: TritonSettings
    gateway: GatewaySettings | None
    supervision: Supervision
    scaling: Scaling
    _values: Values = field(repr=False)

    @classmethod
    def of(cls, values: Values) -> "Deployment":
        supervision = validate(Supervision, values)
        triton = validate(TritonSettings, values)
        scaling = validate(Scaling, values)
        health = {"--health-port": scaling.health_port} if scaling.health_port else {}
        if supervision.headless:
            _refuse_gateway_options(values)
            _refuse_shared_ports(triton.ports | health)
            models = list_models(values, max_loaded=None)
            _refuse_what_needs_a_gateway(models)
            check_ranks(models, scaling)
            return cls(models, triton, None, supervision, scaling, values)
        if health:
            raise UsageError("--health-port needs --headless. A gateway has its own /health.")
        address = {"triton_url": Given(triton.grpc_address, "--triton-host")}
        gateway = validate(GatewaySettings, values | address)
        _refuse_shared_ports(triton.ports | ({} if gateway.uds else {"--port": gateway.port}))
        models = list_models(values, gateway.max_loaded_models)
        check_ranks(models, scaling)
        return cls(models, triton, gateway, supervision, scaling, values)

    def models_given(self, kinds: Mapping[str, ModelKind]) -> list[ModelSpec]:
        """`models`, with the options and the KV budget dealt to those that can use them."""
        max_loaded = self.gateway.max_loaded_models if self.gateway else None
        return list_models(self._values, max_loaded, kinds)


def _refuse_gateway_options(values: Values) -> None:
    others = options_of(commands.DECODER, commands.SUPERVISION)
    for option in commands.GATEWAY:
        if option.name in values and option.name not in others:
            raise UsageError(
                f"{values[option.name].origin} is the gateway's, and --headless runs none. Give "
                "it to despina gateway; Triton's own options begin with --triton."
            )


def _refuse_what_needs_a_gateway(models: list[ModelSpec]) -> None:
    for model in models:
        if not model.eager:
            raise UsageError(
                f"{model.id} is not eager, but under --headless nothing would load it. Remove its "
                "'eager' key."
            )
        if model.aliases:
            raise UsageError(
                f"{model.id} has other ids, but under --headless Triton knows only one. Give it "
                "one --served-model-name, and no 'aliases'."
            )


def _refuse_shared_ports(ports: dict[str, int]) -> None:
    owners: dict[int, str] = {}
    for flag, port in ports.items():
        if (owner := owners.setdefault(port, flag)) != flag:
            raise UsageError(f"{flag} and {owner} are both {port}. Give {owner} another port.")
