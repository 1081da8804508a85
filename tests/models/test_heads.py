"""Draft heads, against their references' logits. A wrong one would merely seem slow."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare, prepare_drafter
from despina.errors import SetupError
from despina.protocol.step import DraftPlan
from despina.runners import kv_groups, open_runner
from despina.runners.direct import DirectBatch
from despina.settings import DecoderSettings
from tests.support.families import TOKEN_IDS, write_case
from tests.support.gguf_files import converted
from tests.support.heads import DEPTH, HEADS, LENGTHS, VOCAB_SIZE, recording, write_head

TOLERANCE = 3e-4


def opened(target, head=None, quantization="none", overrides=None, **settings):
    source = SourceSettings(quantization=quantization)
    model = prepare(str(target), source.model_copy(update={"hf_overrides": overrides}))
    if head:
        settings["spec_model"] = str(prepare_drafter(str(head), source))
    settings = DecoderSettings(kv_cache_dtype="float32", threads=1, **settings)
    runner = open_runner(model.folder, model.manifest, settings)
    assert runner.kv.layout.groups == kv_groups(model.folder, model.manifest, settings)
    return runner


def drafted_logits(runner, latest_ids=(VOCAB_SIZE - 1,)):
    """The model reads the tokens in pieces, and after each the head is given the next few."""
    batch, found, start = DirectBatch(runner), [], 0
    for length in LENGTHS:
        batch.run([TOKEN_IDS[start : length - 1]])
        [sequence], start, own_rows = batch.sequences, length - 1, None
        sequence.token_ids.append(TOKEN_IDS[start])
        for depth in range(DEPTH):
            span = batch.kv_cache.look_ahead(sequence, TOKEN_IDS[start + depth], depth)
            [row] = runner.draft(DraftPlan([span], depth, own_rows, [latest_ids]))
            own_rows, logits = row.hidden_state[None], np.full(VOCAB_SIZE, -np.inf)
            logits[slice(len(row.logits)) if row.token_ids is None else row.token_ids] = row.logits
            found.append(logits)
        sequence.token_ids.pop()
    return np.array(found)


def errors(runner, name):
    right = recording(name)
    found = np.take_along_axis(drafted_logits(runner), np.array(right["token_ids"]), axis=1)
    return np.abs(found - right["logits"])


@pytest.mark.parametrize("name", HEADS)
def test_a_head_matches_its_reference_and_leaves_the_model_its_bits(name, tmp_path):
    target, head = write_head(tmp_path, name)
    runner, plain = opened(target, head), opened(target, spec_method="none")
    assert errors(runner, name).max() < TOLERANCE
    assert not plain.info.has_draft_head
    ours, theirs = (DirectBatch(each).run([TOKEN_IDS[:40]], 3) for each in (runner, plain))
    assert np.array_equal(ours.logits, theirs.logits)


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe"])
def test_the_head_of_a_gguf_file_matches_too(name, tmp_path):
    assert errors(opened(converted(tmp_path, f"head-{name}")), name).max() < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_next", "eagle3-speculators", "gemma4_assistant-clusters"])
def test_a_rounded_head_stays_close(name, tmp_path):
    error = np.median(errors(opened(*write_head(tmp_path, name), "int8"), name))
    assert 0.001 < error / np.abs(recording(name)["logits"]).mean() < 0.2


def test_rare_tokens_are_scored_only_for_a_text_that_has_many(tmp_path):
    runner = opened(*write_head(tmp_path, "qwen3_5"))
    whole, common = (drafted_logits(runner, [5] * count + [200]) for count in (6, 7))
    assert np.isfinite(whole).all() and np.isinf(common[:, 64:]).all()
    assert np.array_equal(whole[:, :64], common[:, :64])


def test_a_checkpoint_with_half_a_head_is_served_without_it(tmp_path, caplog):
    shapes = recording("qwen3_next")["shapes"]
    del shapes["mtp.norm.weight"]
    assert not opened(*write_head(tmp_path, "qwen3_next", shapes)).info.has_draft_head
    assert "draft head is left out" in caplog.text and "shared_head.norm" in caplog.text


@pytest.mark.parametrize(
    ("name", "target", "problem"),
    [
        ("eagle3", "llama3", "reads hidden states"),
        ("gemma4_assistant", "gemma4_text", "reads hidden states"),
        ("gemma4_assistant", "gemma4_text-e", "reads keys and values"),
    ],
)
def test_a_head_of_another_model_is_refused(name, target, problem, tmp_path):
    _, head = write_head(tmp_path, name)
    overrides = {"sliding_window": 30} if target == HEADS[name].target else None
    with pytest.raises(SetupError, match=problem):
        opened(write_case(tmp_path / "other", target), head, overrides=overrides)


def test_a_head_of_another_vocabulary_is_refused(tmp_path):
    target, head = write_head(tmp_path, "eagle3")
    (head / "config.json").write_text(json.dumps(HEADS["eagle3"].config | {"vocab_size": 999}))
    with pytest.raises(SetupError, match="another vocabulary"):
        opened(target, head)

    weights = load_file(head / "model.safetensors")
    save_file(weights | {"d2t": weights["d2t"] - 99}, head / "model.safetensors")
    with pytest.raises(SetupError, match="d2t does not list 100 tokens"):
        opened(target, head)
