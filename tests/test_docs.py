import pytest

from despina.cli.commands import COMMANDS
from scripts.update_docs import DOCS, PAGES, updated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert updated(text) == text, "Run .venv/bin/python -m scripts.update_docs"


def test_every_option_is_described_and_documented():
    text = (DOCS / "reference/flags.md").read_text(encoding="utf-8").replace("[no-]", "")
    for command in COMMANDS.values():
        for option in command.options.values():
            assert option.field.description and f"`{option.flag}" in text, option.name
