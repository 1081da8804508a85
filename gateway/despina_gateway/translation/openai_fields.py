"""Request fields that several of OpenAI's APIs share, and the options that they set."""

from typing import Any, Literal

from despina.protocol.dialects import offer_to_template

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
Verbosity = Literal["low", "medium", "high"]


def set_verbosity(options: dict[str, Any], verbosity: Verbosity) -> None:
    if verbosity != "medium":
        offer_to_template(options, verbosity=verbosity)
