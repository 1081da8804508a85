import re
import sys

import pytest

from despina.cli.commands import COMMANDS
from scripts.update_docs import DOCS, PAGES, updated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert updated(text) == text, "Run .venv/bin/python -m scripts.update_docs"


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in {*PAGES, *DOCS.parent.glob("*.md")}:
        text = page.read_text(encoding="utf-8")
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_option_is_described_and_documented():
    text = (DOCS / "reference/flags.md").read_text(encoding="utf-8").replace("[no-]", "")
    for command in COMMANDS.values():
        for option in command.options.values():
            assert option.field.description and f"`{option.flag}" in text, option.name


def test_the_recipe_for_your_own_triton_has_what_a_decoder_imports():
    recipe = re.search(r"```dockerfile(.*?)```", (DOCS / "models.md").read_text("utf-8"), re.DOTALL)
    packages = "backend serving engine text runners kv_cache kernels telemetry protocol formats"
    imported = {
        name
        for package in packages.split()
        for path in (DOCS.parent / "despina" / package).rglob("*.py")
        for name in re.findall(r"^(?:from|import) (\w+)", path.read_text("utf-8"), re.MULTILINE)
    }
    # Triton brings the first, and the recipe's packages bring the others.
    given = {"triton_python_backend_utils", "despina", "google", "grpc", "pydantic_core"}
    installed = set(re.findall(r"\w+", recipe[1].replace("-", "_")))
    assert imported - sys.stdlib_module_names - given - installed == set()
