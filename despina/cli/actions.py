"""What each command does. Heavy libraries are imported late, so that `serve` stays small."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from despina import convert
from despina.cli import cached_models, commands
from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.cli.layers import Values, validate
from despina.cli.process_list import hide_secrets
from despina.clients import chat
from despina.clients.bench.settings import BenchSettings
from despina.convert.versions import served_versions
from despina.errors import UsageError
from despina.formats.manifest import HEAD_FILE
from despina.machine import available_cpus, cache_dir, raise_open_file_limit
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.manager.preparation import with_draft_model
from despina.supervisor.serve import serve
from despina.supervisor.settings import Logging
from despina_gateway.settings import GatewaySettings, Plan

logger = logging.getLogger(__name__)


def perform(arguments: Sequence[str]) -> None:
    command, values = parse(arguments, os.environ)
    hide_secrets(values)
    logging.getLogger("despina").setLevel(validate(Logging, values).log_level.upper())
    raise_open_file_limit()
    if command.name in ("serve", "run-batch", "convert", "attach", "pull"):
        _unwind_on_signals()
        # A conversion uses NumPy's BLAS, which counts the host's cores and knows of no quota.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(available_cpus()))
    _ACTIONS[command.name](values)


def _unwind_on_signals() -> None:
    """Makes SIGTERM and a closed terminal act like Ctrl-C, so that everything is tidied."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _convert(values: Values) -> None:
    model = validate(commands.OneModel, values).model
    out = validate(commands.OutputRepository, values).out
    source = validate(SourceSettings, values)
    written = convert.write_repository(model, source, out, _only_name(values), _decoder(values))
    _report_version(written.folder)


def _attach(values: Values) -> None:
    from despina.convert.existing import add_decoder

    repository = validate(commands.Attachment, values).repository
    source = validate(SourceSettings, values)
    written = add_decoder(repository, source, _only_name(values), _decoder(values))
    _report_version(written.folder)


def _report_version(folder: Path) -> None:
    print(f"Wrote {folder.parent}")
    if folder not in served_versions(folder.parent):
        logger.warning("That is version %s, which its version_policy leaves out.", folder.name)
    elif folder.name != "1":
        logger.info("That is version %s. The earlier ones are kept.", folder.name)


def _decoder(values: Values) -> DecoderSettings:
    asked = validate(DecoderSettings, values)
    decoder = with_draft_model(asked, validate(SourceSettings, values))
    if decoder.spec_model and Path(decoder.spec_model).is_relative_to(cache_dir()):
        cure = f"Run despina convert {asked.spec_model} --out DIR"
        if Path(decoder.spec_model, HEAD_FILE).exists():
            cure = f"Copy {decoder.spec_model} to a DIR"
        raise UsageError(
            "A stored model cannot keep its --spec-model in the cache, which may be deleted. "
            f"{cure}, and give --spec-model DIR."
        )
    return decoder


def _only_name(values: Values) -> str | None:
    names = validate(commands.ServedNames, values).names
    if len(names) > 1:
        raise UsageError("A stored model has one id. Give --served-model-name only one.")
    return next(iter(names), None)


def _pull(values: Values) -> None:
    cached_models.pull(
        validate(cached_models.PullSettings, values).model, validate(SourceSettings, values)
    )


def _gateway(values: Values) -> None:
    from despina_gateway.main import run

    run(Plan(settings=validate(GatewaySettings, values)))


def _run_batch(values: Values) -> None:
    from despina.cli.batch import run_batch

    run_batch(values)


def _bench(values: Values) -> None:
    from despina.clients.bench.load import run

    run(validate(BenchSettings, values))


_ACTIONS: dict[str, Callable[[Values], None]] = {
    "serve": lambda values: serve(deployment_of(values)),
    "run-batch": _run_batch,
    "gateway": _gateway,
    "convert": _convert,
    "attach": _attach,
    "pull": _pull,
    "list": lambda values: cached_models.show(validate(cached_models.Listing, values)),
    "rm": lambda values: cached_models.remove(validate(cached_models.Removal, values)),
    "chat": lambda values: chat.run(validate(chat.ChatSettings, values)),
    "bench": _bench,
}
