"""One spelling for a model's name, of the several that Ollama's and the hub's users write."""

import re

_HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/", re.IGNORECASE)


def canonical_name(name: str) -> str:
    """`hf.co/ORG/NAME:TAG` is `ORG/NAME:TAG`. Ollama's clients add `:latest` for no tag."""
    return _HUB_ADDRESS.sub("", name).removesuffix(":latest")
