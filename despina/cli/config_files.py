"""Reads YAML, TOML and JSON files as people save them."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from despina.errors import UsageError, quoted

MAX_FILE_BYTES = 4 * 2**20

#: Web pages have them. YAML takes one for a letter, and would misread the line without a word.
_NO_BREAK_SPACE = re.compile(r'[ -]*("?[\w-]+"? *[:=] *)?\xa0')
_YAML_NULL = "tag:yaml.org,2002:null"
_YAML_MERGE = "tag:yaml.org,2002:merge"


def read_table(path: Path) -> dict[str, Any]:
    """The file's top-level table. Its format comes from its suffix; YAML also reads JSON."""
    parse = _PARSERS.get(path.suffix.lower(), _parse_yaml)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
        text = data.decode(json.detect_encoding(data))
        for number, line in enumerate(text.split("\n"), 1):
            if _NO_BREAK_SPACE.match(line):
                raise ValueError(f"line {number} has a no-break space. Type a plain one")
        table = parse(text) if text.strip() else {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {_describe(error)}.") from error
    if not isinstance(table, dict):
        raise UsageError(
            f"{path} must hold options by name, such as 'port: 8080' in a .yaml file or "
            "'port = 8080' in a .toml file."
        )
    return table


def as_typed(value: Any) -> Any:
    """Scalars as they would follow a flag, so that a revision made of digits is still text."""
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return json.dumps(value) if isinstance(value, int | float) else value


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {quoted(key)} appears twice")
        table[key] = value
    return table


def _parse_yaml(text: str) -> Any:
    loader = yaml.SafeLoader(text)
    root = loader.get_single_node()
    return _yaml_options(loader, root) if root else {}


def _yaml_options(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """Options' scalars stay as written: YAML would read the key 0123 as 83, and `no` as false."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _YAML_NULL else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_options(loader, item) for item in node.value]
    assert isinstance(node, yaml.MappingNode)
    _unique((str(key.value), None) for key, _ in node.value if key.tag != _YAML_MERGE)
    loader.flatten_mapping(node)
    return {
        str(key.value): loader.construct_object(value, deep=True)
        if isinstance(value, yaml.MappingNode)
        else _yaml_options(loader, value)
        for key, value in node.value
    }


def _describe(error: Exception) -> str:
    """One line that quotes none of the file, which may hold keys."""
    match error:
        case OSError():
            return str(error.strerror)
        case UnicodeError():
            return "it is not Unicode text. Save it as UTF-8"
        case RecursionError():
            return "it is nested too deeply"
        case yaml.MarkedYAMLError() if error.problem_mark:
            return f"{error.problem} (at line {error.problem_mark.line + 1})"
        case _:
            return str(error).splitlines()[0]


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}
