"""Finds a model's chat templates and runs them, in Transformers' dialect and Jinja's sandbox."""

import json
import os.path
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from despina.errors import SetupError, invalid, quoted
from despina.text.files import read_config, read_text

_MAX_REASON_CHARS = 300


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals["raise_exception"] = _raise_exception
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

BUILT_IN_NAMES = frozenset(_JINJA.globals)


class Template:
    def __init__(self, source: str) -> None:
        try:
            tree = _JINJA.parse(source)
            constants = [node.value for node in tree.find_all(nodes.Const)]
            attributes = [node.attr for node in tree.find_all(nodes.Getattr)]
            self._compiled = _JINJA.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give a working one with --chat-template."
            ) from None
        self.source = source
        #: The words that the template may look up or compare with, such as roles.
        self.keywords = frozenset(
            word for word in constants + attributes if isinstance(word, str) and word.isidentifier()
        )

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error)[:_MAX_REASON_CHARS]
            raise invalid(
                f"The model's chat template refused this conversation: {reason!r}.", "messages"
            ) from None


def find_templates(folder: Path, override: str | None) -> dict[str, Template]:
    """The templates named `default` and `tool_use`, where the model has them."""
    sources = _stored_sources(folder) if override is None else {"default": _read_flag(override)}
    return {name: Template(sources[name]) for name in ("default", "tool_use") if name in sources}


def _read_flag(value: str) -> str:
    # Unlike `Path.is_file`, this does not raise on a template too long to be a file name.
    if os.path.isfile(value):  # noqa: PTH113
        return read_text(Path(value))
    if "{{" not in value and "{%" not in value:
        raise SetupError(f"--chat-template {quoted(value)} is neither a file nor a Jinja template.")
    return value


def _stored_sources(folder: Path) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if files["default"].exists():
        return {name: read_text(path) for name, path in files.items() if path.exists()}
    for config in ("chat_template.json", "tokenizer_config.json"):
        match read_config(folder / config).get("chat_template"):
            case str(source) if source:
                return {"default": source}
            case list(entries):
                return {entry["name"]: entry["template"] for entry in entries}
            case dict(sources):
                return sources
    return {}
