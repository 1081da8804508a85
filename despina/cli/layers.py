"""Lays flags over variables, and variables over the config file, then builds settings from them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from despina.cli import vllm_flags
from despina.cli.commands import ALTERNATIVES, COMMANDS, SERVE
from despina.cli.config_files import as_typed, read_table
from despina.cli.options import Command, Section, flag_of, name_of, nearest
from despina.errors import RequestError, UsageError, quoted
from despina.spellings import absolute_path

Settings = TypeVar("Settings", bound=BaseModel)

_PREFIX = "DESPINA_"
#: Variables that are not options.
_OTHER_VARIABLES = ("cache_dir", "isa", "werror", "python")
#: Options that only tune a feature, and those that turn it on. A listed model may have its own.
_TUNES = {
    ("prefill_min_tokens", "prefill_timeout"): ("prefill_peers", "models_config"),
    ("media_fetch_timeout",): ("allowed_media_domains",),
    ("allowed_methods", "allowed_headers", "allow_credentials"): ("allowed_origins",),
    ("max_log_len",): ("enable_log_requests", "enable_log_outputs", "enable_log_deltas"),
}
#: Options, and the one that turns them off.
_OVERRULED = {
    ("host", "port"): "uds",
    ("log_stats_interval",): "disable_log_stats",
    ("disable_access_log_for_endpoints",): "disable_access_log",
}

_OFF = ("false", "no", "off", "0", "[]")

log = logging.getLogger(__name__)


class Given(NamedTuple):
    value: Any
    #: How a message names it: `--port`, `DESPINA_PORT` or `'port' in despina.yaml`.
    origin: str
    #: Where a relative path in it starts.
    folder: Path


#: By option name, with underscores.
Values = dict[str, Given]


def gather(command: Command, flags: Values, environment: Mapping[str, str]) -> Values:
    layers = [_variables(command, environment), dict(flags)]
    if configs := [layer.pop("config") for layer in layers if "config" in layer]:
        path = Path(absolute_path(configs[-1].value, Path.cwd()))
        layers.insert(0, values_of(read_table(path), path))
    values: Values = {}
    for layer in (interpret(command, layer) for layer in layers):
        replaced = {name for names in ALTERNATIVES if layer.keys() & names for name in names}
        values = {name: values[name] for name in values if name not in replaced} | layer
    _warn_of_idle_options(values)
    return values


def _warn_of_idle_options(values: Values) -> None:
    """They are not refused, since one config file may serve with the feature on and off."""
    on = {name for name, given in values.items() if str(given.value).lower() not in _OFF}
    for names, switches in _TUNES.items():
        for name in on.intersection(names) if on.isdisjoint(switches) else ():
            log.warning("%s has no effect without %s.", values[name].origin, flag_of(switches[0]))
    for names, switch in _OVERRULED.items():
        for name in on.intersection(names) if switch in on else ():
            log.warning("%s has no effect with %s.", values[name].origin, values[switch].origin)


def values_of(table: dict[str, Any], path: Path, place: str = "") -> Values:
    """A table from the file at `path`. Null means unset."""
    values: Values = {}
    for key, value in table.items():
        given = Given(as_typed(value), f"{quoted(key)} in {place or path}", path.parent)
        if (earlier := values.setdefault(name_of(key), given)) is not given:
            raise UsageError(f"{quoted(key)} repeats {earlier.origin}. Remove one of them.")
    return {name: given for name, given in values.items() if given.value is not None}


def _variables(command: Command, environment: Mapping[str, str]) -> Values:
    """The environment is shared between commands, so another one's variables are left alone."""
    wanted = {"config", *command.options, *(vllm_flags.rules() if command is SERVE else ())}
    known = {*_OTHER_VARIABLES, *(name for other in COMMANDS.values() for name in other.options)}
    values: Values = {}
    for variable, text in environment.items():
        # Kubernetes sets DESPINA_PORT=tcp://... beside a service named despina.
        if not variable.startswith(_PREFIX) or not text or text.startswith("tcp://"):
            continue
        name = name_of(variable.removeprefix(_PREFIX))
        if name in wanted:
            values[name] = Given(text.strip("\r\n"), variable, Path.cwd())
        elif name not in known and (guess := nearest(name, wanted, cutoff=0.75)):
            log.warning("%s is ignored. Did you mean %s?", variable, _PREFIX + guess.upper())
    return values


def interpret(command: Command, layer: Values) -> Values:
    """One layer under our own options' names, with `no-` forms and vLLM's flags translated."""
    values: Values = {}
    for written, given in layer.items():
        for name, value in _translate(command, written, given).items():
            refuse_unknown(command, name, given.origin)
            if name in values and values[name].value != value:
                raise UsageError(f"Give {values[name].origin} or {given.origin}, not both.")
            is_path = command.options[name].is_path
            values[name] = given._replace(
                value=absolute_path(value, given.folder) if is_path else value
            )
    for names in ALTERNATIVES:
        if len(origins := [values[name].origin for name in names if name in values]) > 1:
            raise UsageError(f"Give only one of {' and '.join(origins)}.")
    return values


def _translate(command: Command, name: str, given: Given) -> dict[str, Any]:
    refuse_unknown(command, name, given.origin)
    value = given.value
    if name.startswith("no_") and name not in command.options:
        try:
            name, value = name.removeprefix("no_"), not TypeAdapter(bool).validate_python(value)
        except ValidationError as error:
            raise UsageError(f"Invalid {given.origin}: it must be true or false.") from error
    if name in command.options:
        return {name: value}
    return vllm_flags.rules()[name].apply(value, given.origin)


def refuse_unknown(command: Command, name: str, origin: str) -> None:
    """Returns only for an option, a switch's `no-` form, or a flag of vLLM's that may be taken."""
    plain = name.removeprefix("no_")
    rule = vllm_flags.rules().get(plain) if command.reads_vllm_flags else None
    meaning = command.options.get(plain) or rule
    if meaning is rule and rule and rule.always_stops:
        raise rule.refusal(origin)
    if name in command.options or (meaning and (name == plain or meaning.is_switch)):
        return
    hint = "."
    if owners := [other.title for other in COMMANDS.values() if name in other.options]:
        hint = f", but of {owners[0]}."
    elif name == "models":
        hint = ". Give a list of models to despina serve with --models-config."
    elif guess := nearest(name, command.options):
        hint = f". Did you mean {flag_of(guess)[0 if origin.startswith('--') else 2 :]}?"
    raise UsageError(f"{origin} is not an option of {command.title}{hint}")


def validate(model: type[Settings], values: Values) -> Settings:
    """Builds `model` from the values that it has fields for. No message repeats a value."""
    own = {each.name: values[each.name] for each in Section("", model) if each.name in values}
    try:
        return model.model_validate(
            {name: given.value for name, given in own.items()},
            context={name: given.folder for name, given in own.items()},
        )
    except RequestError as error:
        raise UsageError(error.message) from error
    except RecursionError as error:
        raise UsageError("An option's JSON is nested too deeply.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            raise UsageError(f"{message[0].upper()}{message[1:]}.") from error
        name = str(problem["loc"][0])
        if name not in own:
            raise UsageError(f"{flag_of(name)} is required.") from error
        raise UsageError(f"Invalid {own[name].origin}: {message}.") from error
