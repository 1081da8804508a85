from itertools import count

import pytest

from despina.convert import SourceSettings, prepare
from despina.engine.draws import Draws
from despina.engine.request import Request
from despina.errors import SetupError
from despina.protocol.step import StepResult
from despina.runners import open_runner, stored
from despina.runners.paged import PagedRunner
from despina.serving import self_tests
from despina.serving.model import open_model
from despina.settings import DecoderSettings
from tests.support.tiny import tiny_checkpoint
from tests.support.toy_runner import drain


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(self_tests, "_LEAST_SECONDS", 0)
    return prepare(str(tiny_checkpoint(tmp_path / "model")), SourceSettings())


def test_only_a_pass_is_remembered_and_only_for_the_same_files_and_settings(model, monkeypatch):
    def start(outcome, **settings):
        monkeypatch.setattr(self_tests, "is_batch_invariant", lambda *_: outcome)
        runner = open_runner(model.folder, model.manifest, DecoderSettings(**settings))
        return self_tests.passes_self_test(runner, 100, 100)

    assert [start(False), start(False), start(True), start(False)] == [False, False, True, True]
    assert not start(False, kv_cache_dtype="int8")
    model.manifest.graph_path(model.folder).with_name("model.onnx.data").touch()
    assert not start(False)


def test_a_second_start_neither_runs_the_model_nor_reads_its_stored_weights(model, monkeypatch):
    open_model(model.folder, DecoderSettings(threads=1))
    monkeypatch.delattr(self_tests, "is_batch_invariant")
    monkeypatch.delattr(stored.np, "memmap")

    assert open_model(model.folder, DecoderSettings(threads=1)).description.batch_invariant


def test_after_a_failed_test_each_sequence_runs_alone(model, monkeypatch):
    monkeypatch.setattr(self_tests, "is_batch_invariant", lambda *_: False)
    opened = open_model(model.folder, DecoderSettings(threads=1))
    plans, run = [], opened.runner.run
    opened.runner.run = lambda plan: plans.append(plan) or run(plan)
    for name in "ab":
        opened.engine.submit(Request(name, [ord(name)] * 20, 2, Draws()))
    drain(opened.engine)

    assert opened.description.batch_invariant
    runs = [[(span.start, len(span.token_ids)) for span in plan.spans] for plan in plans]
    assert runs == [[(0, 16)], [(16, 4)]] * 2 + [[(20, 1)]] * 2


def test_a_model_that_cannot_repeat_a_run_starts_only_without_the_promise(model, monkeypatch):
    run, noise = PagedRunner.run, count()
    monkeypatch.setattr(
        PagedRunner, "run", lambda *args: StepResult(run(*args).logits + next(noise))
    )
    with pytest.raises(SetupError, match="add --no-batch-invariant"):
        open_model(model.folder, DecoderSettings(threads=1))
    settings = DecoderSettings(threads=1, batch_invariant=False)
    assert not open_model(model.folder, settings).description.batch_invariant
