import re
from pathlib import Path

import pytest

from despina.cli import vllm_flags
from despina.cli.commands import COMMANDS, SERVE
from despina.cli.options import name_of
from despina.errors import UsageError

FLAGS = (Path(__file__).parents[1] / "data/vllm_flags.txt").read_text().split()
OURS = {"config", *SERVE.options}


def test_every_flag_is_listed_once():
    shared = [flag for flags, _ in vllm_flags.groups().values() for flag in flags]
    ruled = [
        flag
        for _, rules in vllm_flags.groups().values()
        for rule in rules
        for flag in rule.flags.split()
    ]
    assert sorted(f"--{flag}" for flag in shared + ruled) == sorted(FLAGS)
    assert {name_of(flag) for flag in shared} == OURS & {name_of(flag) for flag in FLAGS}


def test_every_flag_is_ours_or_asks_for_what_we_do_or_stops_with_one_line(plan):
    untouched = plan()
    for flag in FLAGS:
        rule = vllm_flags.rules().get(name_of(flag))
        if name_of(flag) in OURS or rule.means:
            continue
        negated = flag.replace("--", "--no-")
        uses = {"true": ([flag], negated), "false": ([negated], flag)}
        others = ([f"{flag} {value}" for value in rule.accepts.split()], f"{flag} 7")
        uses["true false"] = ([flag, negated], None)
        accepted, refused = uses.get(rule.accepts, others)
        assert all(plan(use) == untouched for use in accepted)
        if refused:
            with pytest.raises(UsageError, match=f"^{refused.split()[0]} [^\n]+\\.$"):
                plan(refused)


def test_the_cures_name_options_that_exist():
    known = OURS | COMMANDS["gateway"].options.keys()
    for rule in vllm_flags.rules().values():
        assert {name_of(flag) for flag in re.findall(r"--[a-z-]+", rule.says)} <= known


def test_a_usual_vllm_command_line_works(plan):
    deployment = plan(
        "a/b -tp 1 --dtype auto --enable-auto-tool-choice --tool-call-parser hermes -q int4 "
        "--trust-remote-code --enable-lora --max-lora-rank 64 --disable-custom-all-reduce "
        "--uvicorn-log-level warning --disable-uvicorn-access-log --served-model-name x y"
    )
    model = deployment.models[0]
    assert (model.id, model.aliases, model.source.quantization) == ("x", ("y",), "int4")
    assert (deployment.gateway.log_level, deployment.gateway.disable_access_log) == (
        "warning",
        True,
    )


def test_all_ranks_are_local(plan):
    assert plan("-dp 1 --data-parallel-size-local 1") == plan()
    with pytest.raises(UsageError, match="--data-parallel-size-local, not both"):
        plan("-dp 2 --data-parallel-size-local 1")


def test_a_switch_may_stand_for_a_value(plan):
    assert plan("--language-model-only") == plan("--limit-mm-per-prompt 0") != plan()
    assert plan("--no-language-model-only") == plan(DESPINA_LANGUAGE_MODEL_ONLY="0") == plan()


def test_files_and_variables_are_held_to_the_same_rules(plan):
    Path("c.yaml").write_text("enable-lora: true\ngpu-memory-utilization: 0.9\n")
    with pytest.raises(UsageError, match=r"'gpu-memory-utilization' .* --kv-cache-memory-bytes"):
        plan("--config c.yaml")
    with pytest.raises(UsageError, match="DESPINA_DECODE_CONTEXT_PARALLEL_SIZE can only be 1"):
        plan(DESPINA_DECODE_CONTEXT_PARALLEL_SIZE="2")
