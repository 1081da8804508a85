"""Reads a command line. Its grammar and help come from the commands' options."""

import argparse
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from despina import __version__
from despina.cli import vllm_flags
from despina.cli.commands import COMMANDS, MODEL_OPTIONS
from despina.cli.layers import Given, Values, gather, refuse_unknown
from despina.cli.options import Command, Option, flag_of, name_of, nearest
from despina.errors import UsageError

_EPILOG = (
    "Every option also comes from a variable, such as DESPINA_MAX_MODEL_LEN, and from --config. "
    "Flags win over variables, and variables over the file."
)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[Command, Values]:
    """The command, and all that it was given. Exits by itself after --help and --version."""
    command = _choose_command(arguments[:1])
    flags = _read_flags(command, arguments[1:])
    values = gather(command, flags, environment)
    choices = {command.positional, *MODEL_OPTIONS}
    if command.positional and choices.isdisjoint(flags):
        _check_for_swallowed_model(flags, is_named_elsewhere=not choices.isdisjoint(values))
    return command, values


def _choose_command(words: Sequence[str]) -> Command:
    if words and not words[0].startswith("-"):
        if words[0] in COMMANDS:
            return COMMANDS[words[0]]
        guess = nearest(words[0], COMMANDS) or f"serve {words[0]}"
        raise UsageError(f"There is no command {words[0]!r}. Did you mean despina {guess}?")
    parser = _Parser(prog="despina", description="A language model server for CPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(metavar="COMMAND")
    for command in COMMANDS.values():
        choices.add_parser(command.name, help=command.summary)
    parser.parse_known_args(words)
    raise UsageError(f"Begin with a command: {', '.join(COMMANDS)}.")


def _read_flags(command: Command, words: Sequence[str]) -> Values:
    parsed = vars(_parser(command).parse_args([_normalise(command, word) for word in words]))
    first = parsed.pop("first", None)
    flags = {
        name: Given(value, flag_of(f"no_{name}" if value is False else name), Path.cwd())
        for name, value in parsed.items()
    }
    if command.positional and first not in (None, []):
        if command.positional in flags:
            raise UsageError(f"Give {command.positional.upper()} or its flag, not both.")
        flags[command.positional] = Given(first, command.positional.upper(), Path.cwd())
    return flags


def _normalise(command: Command, word: str) -> str:
    """Lets a flag have underscores, and stops at one that the command does not have."""
    flag, equals, value = word.partition("=")
    if command.reads_vllm_flags:
        flag = vllm_flags.SHORT_FLAGS.get(flag, flag)
    if not re.fullmatch(r"--[\w.-]+", flag):
        return word
    if (name := name_of(flag)) not in ("help", "config"):
        refuse_unknown(command, name, flag)
    return flag_of(name) + equals + value


def _check_for_swallowed_model(flags: Values, is_named_elsewhere: bool) -> None:
    """In `--api-key KEY MODEL`, the model would become a second key."""
    for name, given in flags.items():
        match given.value:
            case [_, *_, str(last)] if _HUB_ID.fullmatch(last) or os.path.lexists(last):
                doubt = (
                    f"{given.origin} takes several values, and its last looks like a model. Put "
                    "the model straight after the command."
                )
                if not is_named_elsewhere:
                    raise UsageError(doubt)
                if name == "api_key":  # Anyone could guess such a key.
                    log.warning("%s", doubt)


def _parser(command: Command) -> argparse.ArgumentParser:
    takes_several = command.positional and command.options[command.positional].takes_several
    positional = f" [{command.positional.upper()}]" if command.positional else ""
    positional = positional.replace("]", " ...]") if takes_several else positional
    parser = _Parser(
        prog=command.title,
        usage=f"%(prog)s{positional} [OPTION ...]",
        description=command.summary,
        epilog=_EPILOG,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="PATH", help="A YAML, TOML or JSON file of options.")
    if command.positional:
        count = "*" if takes_several else "?"
        parser.add_argument("first", nargs=count, default=None, help=argparse.SUPPRESS)
    unlisted = dict(command.options)
    for section in command.sections:
        group = parser.add_argument_group(section.title)
        for option in section:
            if unlisted.pop(option.name, None):
                group.add_argument(option.flag, **_argument(option))
    for name, rule in vllm_flags.rules().items() if command.reads_vllm_flags else ():
        action = argparse.BooleanOptionalAction if rule.is_switch else "store"
        parser.add_argument(flag_of(name), action=action, help=argparse.SUPPRESS)
    return parser


def _argument(option: Option) -> dict[str, Any]:
    default = f" Default: {option.default}." if option.default else ""
    text = f"{option.field.description}{default}".replace("%", "%%")
    if option.is_switch:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    several = {"action": "extend", "nargs": "+"} if option.takes_several else {}
    return {"metavar": option.placeholder, "help": text, **several}
