"""Turns the options of `despina serve` into a deployment, and refuses one that cannot work."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.cli import commands
from despina.cli.commands import DEFAULT_MODEL, ListedModel, ModelChoice
from despina.cli.config_files import read_table
from despina.cli.layers import Given, Values, interpret, validate, values_of
from despina.convert import default_model_id
from despina.convert.contents import Contents, contents_of, is_triton_model
from despina.errors import SetupError, UsageError, quoted
from despina.protocol.catalogue import MANAGER
from despina.protocol.tensors import MAX_NAME_LENGTH, is_usable_name, triton_name
from despina.settings import DecoderSettings
from despina.sources.locate import local_path
from despina.sources.settings import SourceSettings
from despina.supervisor.deployment import Deployment, ModelSpec
from despina.supervisor.ranks import check_ranks
from despina.supervisor.settings import Loading, Scaling, Supervision, TritonSettings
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

    choice = validate(ModelChoice, values)
    models, neighbours = _models(choice, values)
    _refuse_collisions(models)
    is_fixed = scaling.health_port or scaling.pipeline_parallel_size > 1
    is_named = choice.model or choice.models_dir or choice.models_config
    deployment = Deployment(
        models,
        validate(DecoderSettings, values).kv_cache_memory_bytes,
        triton,
        gateway,
        supervision,
        scaling,
        validate(Loading, values),
        serves_stored=not (is_named or is_fixed),
        neighbours=neighbours,
    )
    _refuse_overdrawn_budget(deployment)
    if scaling.health_port:
        _refuse_what_a_replica_cannot_do(deployment)
    check_ranks(models, scaling)
    check_pipeline(deployment)
    limit = deployment.loading.max_loaded_models
    first = [model for model in models if model.eager][:limit]
    return replace(deployment, models=[replace(each, eager=each in first) for each in models])


def _models(choice: ModelChoice, values: Values) -> tuple[list[ModelSpec], list[Path]]:
    """The models, and the other Triton models that lie beside them."""
    shared = {name: given for name, given in values.items() if name != "kv_cache_memory_bytes"}
    if choice.models_config:
        return _listed_models(choice.models_config, shared), []
    if choice.models_dir:
        folders, neighbours = _model_folders(choice.models_dir)
        return [_spec(_in_folder(folder), shared) for folder in folders], neighbours
    paths: list[str] = []
    neighbours = []
    for model in choice.model or [DEFAULT_MODEL]:
        contents = _repository_contents(model)
        is_several = contents and len(contents.converted) > 1
        paths += map(str, contents.converted) if contents and is_several else [model]
        neighbours += contents.triton_models if contents else []
    if choice.names and len(paths) > 1:
        raise UsageError(
            f"{choice.model[0]} holds several models, so --served-model-name cannot name it. Give "
            f"one of them, such as {paths[0]}."
        )
    name, aliases = next(iter(choice.names), None), choice.names[1:]
    return [_spec(ListedModel(path=p, id=name, aliases=aliases), shared) for p in paths], neighbours


def _repository_contents(model: str) -> Contents | None:
    """None unless MODEL is a folder that may be a Triton repository."""
    path = local_path(model)
    is_model = not path or (path / "config.json").exists() or is_triton_model(path)
    return contents_of(path) if path and not is_model else None


def _in_folder(folder: Path) -> ListedModel:
    """A converted model also answers to its own id, which its folder's name may not spell."""
    stored_id = default_model_id(str(folder))
    aliases = [stored_id] if stored_id != folder.name == triton_name(stored_id) else []
    return ListedModel(path=str(folder), id=folder.name, aliases=aliases)


def _spec(entry: ListedModel, values: Values) -> ModelSpec:
    return ModelSpec(
        id=entry.id or default_model_id(entry.path),
        path=entry.path,
        source=validate(SourceSettings, values),
        decoder=validate(DecoderSettings, values),
        aliases=tuple(entry.aliases),
        eager=entry.eager,
    )


def _model_folders(parent: Path) -> tuple[list[Path], list[Path]]:
    """Beside converted models, other Triton models are served as they are."""
    if not parent.is_dir():
        raise SetupError(f"{parent} is not a folder. Give --models-dir a folder of model folders.")
    converted, triton_models, others = contents_of(parent)
    folders = sorted([*(converted or triton_models), *others])
    if not folders or (parent / "config.json").exists():
        raise SetupError(
            f"{parent} is not a folder of model folders. If it is one model, give it as MODEL."
        )
    return folders, triton_models if converted else []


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
    triton_owners = {MANAGER: "the model manager"}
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
        for name in spec.all_triton_names:
            if (owner := triton_owners.setdefault(name, spec.id)) != spec.id:
                raise UsageError(
                    f"{quoted(owner)} and {quoted(spec.id)} would both be {name} in Triton. Give "
                    "one of them another id."
                )


def _refuse_gateway_options(values: Values) -> None:
    sections = (commands.LOADING, commands.DECODER, commands.SUPERVISION, commands.TRITON)
    others = {option.name for section in sections for option in section}
    for option in commands.GATEWAY:
        if option.name in values and option.name not in others:
            raise UsageError(
                f"{values[option.name].origin} is the gateway's, and --headless runs none. Give "
                "it to despina gateway; Triton's own options begin with --triton."
            )


def _refuse_overdrawn_budget(deployment: Deployment) -> None:
    budget = deployment.kv_budget
    has_sharers = not all(model.decoder.kv_cache_memory_bytes for model in deployment.models)
    if budget and deployment.own_pools_bytes + has_sharers > budget:
        raise UsageError(
            f"The models' own KV pools need more than the {budget // 2**20} MiB that all of them "
            "share. Lower those, or raise --kv-cache-memory-bytes."
        )


def _refuse_what_a_replica_cannot_do(deployment: Deployment) -> None:
    if deployment.loading.max_loaded_models or not all(m.eager for m in deployment.models):
        raise UsageError(
            "A replica loads all of its models at the start, since a load through the proxy would "
            "reach only one. Leave out --max-loaded-models and any 'eager' key."
        )


def _refuse_shared_ports(ports: dict[str, int]) -> None:
    owners: dict[int, str] = {}
    for flag, port in ports.items():
        if (owner := owners.setdefault(port, flag)) != flag:
            raise UsageError(f"{flag} and {owner} are both {port}. Give {owner} another port.")
