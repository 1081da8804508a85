"""The command line's grammar and help, made from the commands' options."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from despina import __version__
from despina.cli import vllm_flags
from despina.cli.commands import COMMANDS, Command
from despina.cli.layers import NEGATION, refuse_unknown
from despina.cli.options import Option
from despina.cli.values import Given, UsageError, Values, flag_of, name_of, nearest

_EPILOG = (
    "Every option also comes from a variable, such as DESPINA_MAX_MODEL_LEN, and from --config. "
    "Flags win over variables, and variables over the file."
)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def choose_command(arguments: Sequence[str]) -> Command:
    """Exits by itself after --help and --version."""
    if arguments and not arguments[0].startswith("-"):
        if arguments[0] in COMMANDS:
            return COMMANDS[arguments[0]]
        guess = nearest(arguments[0], COMMANDS) or f"serve {arguments[0]}"
        raise UsageError(f"There is no command {arguments[0]!r}. Did you mean despina {guess}?")
    parser = _Parser(prog="despina", description="A language model server for CPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(metavar="COMMAND")
    for command in COMMANDS.values():
        choices.add_parser(command.name, help=command.summary)
    parser.parse_known_args(arguments[:1])
    raise UsageError(f"Begin with a command: {', '.join(COMMANDS)}.")


def read_flags(command: Command, arguments: Sequence[str]) -> Values:
    words = [_normalise(command, word) for word in arguments]
    parsed = vars(_parser(command).parse_args(words))
    first = parsed.pop("first", None)
    values = {name: Given(value, _flag_as_used(name, value)) for name, value in parsed.items()}
    if command.positional and first is not None:
        if command.positional in values:
            raise UsageError(f"Give {command.positional.upper()} or its flag, not both.")
        values[command.positional] = Given(first, command.positional.upper())
    elif command.positional and command.positional not in values:
        _refuse_swallowed_model(values)
    return values


def _normalise(command: Command, word: str) -> str:
    """Lets a flag have underscores, and stops at one that the command does not have."""
    flag, equals, value = word.partition("=")
    if command.reads_vllm_flags:
        flag = vllm_flags.SHORT_FLAGS.get(flag, flag)
    if not re.fullmatch(r"--[\w.-]+", flag):
        return word
    name = name_of(flag)
    if name not in ("help", "config") and name not in command.options:
        refuse_unknown(command, name, flag)
    return flag_of(name) + equals + value


def _flag_as_used(name: str, value: Any) -> str:
    return flag_of(NEGATION + name if value is False else name)


def _refuse_swallowed_model(values: Values) -> None:
    """In `--api-key KEY MODEL` the model would become a second key."""
    for given in values.values():
        match given.value:
            case [_, *_, str(last)] if _HUB_ID.fullmatch(last) or os.path.lexists(last):
                raise UsageError(
                    f"{given.origin} takes several values, and its last looks like a model. Put "
                    "the model straight after the command."
                )


def _parser(command: Command) -> argparse.ArgumentParser:
    positional = f" [{command.positional.upper()}]" if command.positional else ""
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
        parser.add_argument("first", nargs="?", default=None, help=argparse.SUPPRESS)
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
