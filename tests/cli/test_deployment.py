import json
from pathlib import Path

import pytest

from despina.errors import SetupError, UsageError


def listing(*entries):
    Path("models.json").write_text(json.dumps({"models": entries}))
    return "--models-config models.json"


def test_each_folder_of_models_dir_is_a_model(plan):
    for name in ("b", "a", ".git", "lost+found"):
        Path("all", name).mkdir(parents=True)
    Path("all/notes.txt").touch()
    deployment = plan("--models-dir all")
    assert [(model.id, model.eager) for model in deployment.models] == [("a", True), ("b", True)]
    assert not deployment.serves_stored


def test_the_stored_models_are_served_only_if_none_is_named(plan):
    assert plan().serves_stored and plan("--headless --served-model-name chat").serves_stored
    assert not plan("--headless --health-port 9").serves_stored
    named = plan("o/a hf.co/o/b:Q4_0 --threads 1")
    assert [model.id for model in named.models] == ["o/a", "o/b:Q4_0"] and not named.serves_stored
    with pytest.raises(UsageError, match="need a single MODEL"):
        plan("o/a o/b --served-model-name chat")


def test_a_stored_model_gets_the_servers_options_but_not_the_default_models_own(plan):
    (default,) = plan("--max-num-seqs 3 --tool-call-parser hermes --served-model-name a b").models
    stored = default.for_stored("o/s", Path("s"))
    assert (stored.decoder.max_num_seqs, stored.decoder.tool_call_parser) == (3, "auto")
    assert (stored.id, stored.aliases, stored.eager) == ("o/s", (), False)


@pytest.mark.parametrize("folder", ["missing", "."])
def test_a_models_dir_without_models_is_refused(plan, folder):
    with pytest.raises(SetupError, match="is not a folder"):
        plan(f"--models-dir {folder}")


def test_a_models_own_options_win_over_the_servers(plan):
    Path("models.toml").write_text("""
        [[models]]
        path = "org/first"
        [[models]]
        id = "second"
        path = "org/other"
        eager = false
        max-num-seqs = 2
        quantization = "int4"
    """)
    first, second = plan("--models-config models.toml --max-num-seqs 8 --seed 5").models
    assert (first.id, first.eager, first.decoder.max_num_seqs) == ("org/first", True, 8)
    assert (second.id, second.eager, second.decoder.max_num_seqs) == ("second", False, 2)
    assert (second.source.quantization, second.decoder.seed) == ("int4", 5)


def test_the_models_own_pools_must_leave_some_of_the_budget(plan):
    flags = listing(
        {"path": "o/a", "kv_cache_memory_bytes": "1GiB"}, {"path": "o/b"}, {"path": "o/c"}
    )
    assert plan(f"{flags} --kv-cache-memory-bytes 5GiB").own_pools_bytes == 2**30
    with pytest.raises(UsageError, match="raise --kv-cache-memory-bytes"):
        plan(f"{flags} --kv-cache-memory-bytes 1GiB")


def test_no_more_models_are_eager_than_may_be_loaded(plan):
    flags = listing({"path": "o/a"}, {"path": "o/b"}, {"path": "o/c"})
    deployment = plan(f"{flags} --kv-cache-memory-bytes 4GiB --max-loaded-models 2")
    assert [model.eager for model in deployment.models] == [True, True, False]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "must list 'models'"),
        (["o/a"], "each a table"),
        ([{"id": "a"}], "no 'path' in model 1"),
        ([{"path": "o/a", "eagre": False}], "'eagre' in model 1 .* Did you mean eager"),
        ([{"path": "o/a", "port": 1}], "'port' in model 1 .* despina serve"),
        ([{"path": "o/a"}, {"path": "o/b", "threads": 0}], "Invalid 'threads' in model 2"),
        ([{"path": "o/a"}, {"path": "o/a"}], "named 'o/a'"),
        ([{"path": "o/a", "lora_modules": ["o/b=x"]}, {"path": "o/b"}], "named 'o/b'"),
        ([{"path": "o/a"}, {"path": "o/b", "id": "o_a"}], "would both be o_a in Triton"),
        ([{"path": "o/a"}, {"path": "o/a_logits"}], "would both be o_a_logits in Triton"),
        ([{"path": "o/a", "id": ".."}], "begins with a dot"),
    ],
)
def test_a_bad_listing_is_refused(plan, entries, message):
    with pytest.raises(UsageError, match=message):
        plan(listing(*entries))


def test_only_a_replica_refuses_a_model_that_loads_on_demand(plan):
    flags = listing({"path": "o/a", "eager": False, "aliases": ["a"]}) + " --headless"
    assert plan(f"{flags} --max-loaded-models 1 --enable-admin-endpoints").models[0].aliases
    with pytest.raises(UsageError, match="A replica loads all"):
        plan(f"{flags} --health-port 9")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-dp 2 --threads 1024", "Lower --data-parallel-size or --threads"),
        ("-dp 256", "Lower --data-parallel-size or --threads"),
        ("--cpus 3-1", "--cpus"),
        ("--cpus 0-4095", "may use only"),
        ("--health-port 9", "needs --headless"),
        ("--headless --health-port 8001", "both 8001"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(plan, flags, complaint):
    with pytest.raises(UsageError, match=complaint):
        plan(flags)


def test_a_rank_cannot_take_another_models_name(plan, tmp_path):
    for name in ("tiny", "tiny_rank1"):
        (tmp_path / "models" / name).mkdir(parents=True)

    with pytest.raises(UsageError, match="would both be tiny_rank1"):
        plan("--models-dir models -dp 2")
