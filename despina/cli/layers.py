"""Gathers a command's values: flags win over variables, and variables over the config file."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from despina.cli import vllm_flags
from despina.cli.commands import COMMANDS, SOURCE, Command
from despina.cli.config_files import read_table, values_of
from despina.cli.options import VARIABLE_PREFIX
from despina.cli.settings import ALTERNATIVES
from despina.cli.spellings import absolute_path, respell
from despina.cli.values import Given, UsageError, Values, flag_of, name_of, nearest

NEGATION = "no_"

#: Variables that are not options.
_OTHER_VARIABLES = ("config", "cache_dir", "isa", "werror", "python")

log = logging.getLogger(__name__)


def gather(command: Command, flags: Values, environment: Mapping[str, str]) -> Values:
    variables = _read_variables(command, environment)
    values: Values = {}
    if config := (variables | flags).get("config"):
        path = Path(absolute_path(config))
        values = interpret(command, values_of(read_table(path), path))
    for source in (variables, flags):
        options = {name: given for name, given in source.items() if name != "config"}
        values = _overlay(values, interpret(command, options))
    return values


def interpret(command: Command, source: Values) -> Values:
    """One source's values under our own options' names, in the spellings that they read."""
    values: Values = {}
    for spelling, written in source.items():
        for name, given in _translate(command, spelling, written).items():
            if name in values:
                raise UsageError(f"Give {values[name].origin} or {given.origin}, not both.")
            # To a client, a model is an id on the server, whatever files are here.
            is_id = name == "model" and SOURCE not in command.sections
            values[name] = given if is_id else respell(name, given, command.options[name].is_path)
    for names in ALTERNATIVES:
        if len(origins := [values[name].origin for name in names if name in values]) > 1:
            raise UsageError(f"Give only one of {' and '.join(origins)}.")
    return values


def _overlay(lower: Values, higher: Values) -> Values:
    overridden = {name for names in ALTERNATIVES if higher.keys() & names for name in names}
    return {name: given for name, given in lower.items() if name not in overridden} | higher


def refuse_unknown(command: Command, name: str, origin: str) -> None:
    """Returns only if `name`, though not an option, may stand for one or for our usual way."""
    plain = name.removeprefix(NEGATION)
    if plain in command.options and command.options[plain].is_switch:
        return
    rule = vllm_flags.rules().get(plain) if command.reads_vllm_flags else None
    if rule is None or (plain != name and not rule.is_switch and not rule.always_stops):
        raise _unknown(command, name, origin)
    if rule.always_stops:
        raise rule.refusal(origin)


def _unknown(command: Command, name: str, origin: str) -> UsageError:
    if owners := [other.title for other in COMMANDS.values() if name in other.options]:
        hint = f", but of {owners[0]}."
    elif name == "models":
        hint = ". Give a list of models to despina serve with --models-config."
    elif guess := nearest(name, command.options):
        spelling = flag_of(guess) if origin.startswith("--") else guess.replace("_", "-")
        hint = f". Did you mean {spelling}?"
    else:
        hint = "."
    return UsageError(f"{origin} is not an option of {command.title}{hint}")


def _translate(command: Command, name: str, given: Given) -> Values:
    if name in command.options:
        return {name: given}
    refuse_unknown(command, name, given.origin)
    if name.startswith(NEGATION):
        return _translate(command, name.removeprefix(NEGATION), _negated(given))
    values = vllm_flags.rules()[name].apply(name, given)
    for meaning in values.keys() - command.options.keys():
        refuse_unknown(command, meaning, given.origin)
    return values


def _negated(given: Given) -> Given:
    try:
        return replace(given, value=not TypeAdapter(bool).validate_python(given.value))
    except ValidationError as error:
        raise UsageError(f"Invalid {given.origin}: it must be true or false.") from error


def _read_variables(command: Command, environment: Mapping[str, str]) -> Values:
    """The environment is shared between commands, so another one's variables are left alone."""
    wanted = {"config", *command.options, *(vllm_flags.rules() if command.name == "serve" else ())}
    known = {*_OTHER_VARIABLES, *(name for other in COMMANDS.values() for name in other.options)}
    values: Values = {}
    for variable, text in environment.items():
        # Kubernetes sets DESPINA_PORT=tcp://... beside a service named despina.
        if not variable.startswith(VARIABLE_PREFIX) or not text or text.startswith("tcp://"):
            continue
        name = name_of(variable.removeprefix(VARIABLE_PREFIX))
        if name in wanted:
            values[name] = Given(text.strip("\r\n"), variable)
        elif name not in known and (guess := nearest(name, wanted, cutoff=0.75)):
            log.warning(
                "%s is ignored. Did you mean %s?", variable, VARIABLE_PREFIX + guess.upper()
            )
    return values
