"""Turns the options of `despina serve` into a deployment, and refuses one that cannot work."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.cli import commands
from despina.cli.commands import ListedModel, ModelChoice
from despina.cli.config_files import read_table
from despina.cli.layers import Given, Values, interpret, validate, values_of
from despina.convert import default_model_id
from despina.errors import SetupError, UsageError, quoted
from despina.protocol.tensors import (
    MAX_NAME_LENGTH,
    encoder_name,
    is_usable_name,
    logits_name,
    triton_name,
    vision_name,
)
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.deployment import Deployment, ModelSpec
from despina.supervisor.ranks import check_ranks
from despina.supervisor.settings import Scaling, Supervision, TritonSettings
from despina.supervisor.stages import check_pipeline
from despina_gateway.settings import GatewaySettings


def deployment_of(values: Values) -> Deployment:
    supervision = validate(Supervision, values)
    triton = validate(TritonSettings, values)
    scaling = validate(Scaling, values)
    if supervision.headless or scaling.node_rank:
        _refuse_gateway_options(values)
        gateway = None
        ports = {"--health-port": scaling.health_port} if scaling.health_port else {}
    elif scaling.health_port:
        raise UsageError("--health-port needs --headless. A gateway has its own /health.")
    else:
        address = Given(triton.grpc_address, "--triton-host", Path.cwd())
        gateway = validate(GatewaySettings, values | {"triton_url": address})
        ports = {} if gateway.uds else {"--port": gateway.port}
    _refuse_shared_ports(triton.ports | ports)

    models = _models(values)
    _refuse_collisions(models)
    if gateway is None:
        _refuse_what_needs_a_gateway(models)
    kv_budget = validate(DecoderSettings, values).kv_cache_memory_bytes
    deployment = Deployment(models, kv_budget, triton, gateway, supervision, scaling)
    check_ranks(deployment.models, scaling)
    check_pipeline(deployment)
    return deployment


def _models(values: Values) -> list[ModelSpec]:
    choice = validate(ModelChoice, values)
    shared = {name: given for name, given in values.items() if name != "kv_cache_memory_bytes"}
    if choice.models_config:
        return _listed_models(choice.models_config, shared)
    if choice.models_dir:
        folders = _model_folders(choice.models_dir)
        return [_spec(ListedModel(path=str(path), id=path.name), shared) for path in folders]
    first, *aliases = choice.names or [default_model_id(choice.model)]
    return [_spec(ListedModel(path=choice.model, id=first, aliases=aliases), shared)]


def _spec(entry: ListedModel, values: Values) -> ModelSpec:
    return ModelSpec(
        id=entry.id or default_model_id(entry.path),
        path=entry.path,
        source=validate(SourceSettings, values),
        decoder=validate(DecoderSettings, values),
        aliases=tuple(entry.aliases),
        eager=entry.eager,
    )


def _model_folders(parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise SetupError(f"{parent} is not a folder. Give --models-dir a folder of model folders.")
    folders = sorted(
        path
        for path in parent.iterdir()
        if path.is_dir() and not path.name.startswith(".") and path.name != "lost+found"
    )
    if not folders or (parent / "config.json").exists():
        raise SetupError(
            f"{parent} is not a folder of model folders. If it is one model, give it as MODEL."
        )
    return folders


def _listed_models(path: Path, shared: Values) -> list[ModelSpec]:
    table = values_of(read_table(path), path)
    entries: Any = table.pop("models").value if "models" in table else None
    for given in table.values():
        raise UsageError(
            f"{given.origin} is outside 'models'. Put it in a model's entry, or in --config."
        )
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise UsageError(f"{path} must list 'models', each a table with a 'path'.")
    specs = []
    for number, entry in enumerate(entries, start=1):
        place = f"model {number} of {path}"
        own = interpret(commands.LISTED_MODEL, values_of(entry, path, place))
        if "path" not in own:
            raise UsageError(f"There is no 'path' in {place}. Give a folder or a hub id.")
        spec = _spec(validate(ListedModel, own), shared | own)
        specs.append(replace(spec, own_options=frozenset(own)))
    return specs


def _refuse_collisions(specs: list[ModelSpec]) -> None:
    api_ids: set[str] = set()
    triton_owners: dict[str, str] = {}
    for spec in specs:
        for name in (spec.id, *spec.aliases, *spec.decoder.lora_modules):
            if name in api_ids:
                raise UsageError(f"Two models or adapters are named {quoted(name)}. Rename one.")
            api_ids.add(name)
        if not is_usable_name(spec.triton_name):
            raise UsageError(
                f"The id {quoted(spec.id)} begins with a dot or has over "
                f"{MAX_NAME_LENGTH} characters, so Triton cannot use it. Choose another."
            )
        for name_of in (triton_name, logits_name, vision_name, encoder_name):
            name = name_of(spec.id)
            if (owner := triton_owners.setdefault(name, spec.id)) != spec.id:
                raise UsageError(
                    f"{quoted(owner)} and {quoted(spec.id)} would both be {name} in Triton. Give "
                    "one of them another id."
                )


def _refuse_gateway_options(values: Values) -> None:
    others = {
        option.name for option in (*commands.DECODER, *commands.SUPERVISION, *commands.TRITON)
    }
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
