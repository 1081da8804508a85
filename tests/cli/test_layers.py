"""Flags, variables and config files."""

import codecs
from pathlib import Path

import pytest

from despina.cli.commands import DEFAULT_MODEL
from despina.cli.flags import parse
from despina.cli.layers import validate
from despina.clients.settings import ClientSettings
from despina.errors import UsageError


def decoder(deployment):
    budget = {"kv_cache_memory_bytes": deployment.kv_budget} if deployment.kv_budget else {}
    return deployment.models[0].decoder.model_copy(update=budget)


def test_the_defaults(plan):
    deployment = plan()
    assert [model.id for model in deployment.models] == [DEFAULT_MODEL]
    assert (deployment.gateway.host, deployment.gateway.port) == ("127.0.0.1", 8080)
    assert deployment.gateway.triton_url == "127.0.0.1:8001"
    assert decoder(deployment).as_parameters() == {}


def test_flags_win_over_variables_and_variables_over_the_file(plan):
    Path("c.yaml").write_text("port: 1001\nseed: 1\nthreads: 1\n")
    deployment = plan("--config c.yaml --port 1003", DESPINA_PORT="1002", DESPINA_SEED="2")
    assert deployment.gateway.port == 1003
    assert (decoder(deployment).seed, decoder(deployment).threads) == (2, 1)


def test_a_model_on_the_command_line_overrides_any_other_choice(plan):
    deployment = plan("a/b --model-id x", DESPINA_MODELS_DIR="d", DESPINA_SERVED_MODEL_NAME="y")
    assert [(model.id, model.path) for model in deployment.models] == [("x", "a/b")]


def test_one_flag_reaches_every_part_that_has_it(plan):
    deployment = plan("--max_sessions=3 --shutdown-timeout 7")
    assert deployment.gateway.max_sessions == decoder(deployment).max_sessions == 3
    assert deployment.gateway.shutdown_timeout == deployment.supervision.shutdown_timeout == 7


def test_empty_variables_and_kubernetes_service_links_are_not_options(plan):
    deployment = plan(DESPINA_MODEL="", DESPINA_PORT="tcp://despina:8080", DESPINA_URL="x")
    assert (deployment.models[0].id, deployment.gateway.port) == (DEFAULT_MODEL, 8080)


def test_a_misspelt_variable_is_pointed_out(plan, caplog):
    plan(DESPINA_APIKEY="secret", DESPINA_CACHE_DIR="x")
    assert caplog.messages == ["DESPINA_APIKEY is ignored. Did you mean DESPINA_API_KEY?"]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--prefill-timeout 5", "--prefill-timeout has no effect without --prefill-peers."),
        ("--prefill-timeout 5 --prefill-peers a:1", None),
        ("--max-log-len 9 --enable-log-outputs", None),
        (
            "--max-log-len 9 --no-enable-log-outputs",
            "--max-log-len has no effect without --enable-log-requests.",
        ),
        ("--uds s --port 9000", "--port has no effect with --uds."),
        ("--no-disable-log-stats --log-stats-interval 5", None),
    ],
)
def test_an_option_of_a_feature_that_is_off_is_pointed_out(plan, caplog, flags, warning):
    plan(flags)
    assert caplog.messages == ([warning] if warning else [])


FILES = {
    "c.yaml": "# ours\nkv-cache-memory-bytes: 4GiB\napi_key: 0123\nrevision: 1234567\n"
    "no-enable-prefix-caching: yes\nseed:\ndefault-chat-template-kwargs: {enable_thinking: no}\n",
    "c.toml": 'KV_CACHE_MEMORY_BYTES = "4Gi"\napi-key = ["0123"]\nrevision = 1234567\n'
    "enable-prefix-caching = false\n[default-chat-template-kwargs]\nenable_thinking = false\n",
    "c.JSON": '{"--kv-cache-memory-bytes": 4294967296, "api-key": "0123", "revision": "1234567",\n'
    '\t"enable_prefix_caching": false, "seed": null,\n'
    '"default_chat_template_kwargs": "{\\"enable_thinking\\": false}"}',
}
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_config_files_read_the_same_however_they_were_saved(plan, name, saved_as):
    Path(name).write_bytes(SAVED_AS[saved_as](FILES[name]))
    deployment = plan(DESPINA_CONFIG=name)
    assert deployment.gateway.api_key == ["0123"]
    assert deployment.models[0].source.revision == "1234567"
    assert decoder(deployment).model_dump(exclude_unset=True) == {
        "kv_cache_memory_bytes": 4 * 2**30,
        "enable_prefix_caching": False,
        "default_chat_template_kwargs": {"enable_thinking": False},
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "max-modle-len: 5", "'max-modle-len' in .*c.yaml .* Did you mean max-model-len"),
        ("c.yaml", "port: 1\nport: 2", "'port' appears twice"),
        ("c.json", '{"port": 1, "port": 2}', "'port' appears twice"),
        ("c.toml", "max-num-seqs = 1\nmax_num_seqs = 2", "repeats 'max-num-seqs'"),
        ("c.yaml", "port: eighty", "Invalid 'port' in .*c.yaml: .* integer"),
        ("c.yaml", "seed: 1\napi-key: [secret", r"Cannot read .* \(at line 2\)\.$"),
        ("c.yaml", "api-key: \xa0secret", "line 1 has a no-break space"),
        ("c.yaml", "port: 1\nseed:\xa01\nthreads: 1", "no-break space"),
        ("c.yaml", "task-prompts:\n\xa0\xa0seed: 1", "line 2 has a no-break space"),
        ("c.toml", "seed = 1\nport =\xa01", "line 2 has a no-break space"),
        ("c.yaml", "port = 80", "must hold options by name"),
        ("c.yaml", "a: &a [*a]", "nested too deeply"),
        ("c.yaml", "a: {b: !!python/name:os.getcwd ''}", "Cannot read"),
        ("c.toml", "port: 80", "Cannot read .* line 1"),
        ("c.toml", '[[models]]\npath = "a/b"', "--models-config"),
        ("c.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_place(plan, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message) as refusal:
        plan(f"--config {name}")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config missing.yaml", "Cannot read .*missing.yaml: No such file"),
        ("--prot 1", "Did you mean --port"),
        ("--port", "--port: expected one argument"),
        ("--port 70000", "Invalid --port"),
        ("--port 8001", "--port and --triton-grpc-port are both 8001"),
        ("--triton-url h:1", "not an option of despina serve, but of despina gateway"),
        ("--prefill-peers http://peer:8001", "HOST:PORT"),
        ("--headless --no-enable-debug-endpoints", "--no-enable-debug-endpoints is the gateway's"),
        ("a/b --model c/d", "MODEL or its flag"),
        ("a/b --models-dir d", "only one of MODEL and --models-dir"),
        ("a/b --seed 1 c/d", "Unrecognized arguments: c/d"),
        ("--models-dir d --model-id x", "need a single MODEL"),
        ("--api-key secret some/model", "Put the model straight after the command"),
        ("--override-generation-config {", "Invalid --override-generation-config"),
        ("--lora-modules folder", "NAME=FOLDER"),
        ("--lora-modules a=x a=y", "two adapters are named 'a'"),
        ("""--speculative-config '{"prompt_lookup_max": 4}'""", "'prompt_lookup_max' in"),
        ("""--spec-tokens 2 --speculative-config '{"num_speculative_tokens": 4}'""", "not both"),
    ],
)
def test_wrong_usage_names_the_flag(plan, flags, message):
    with pytest.raises(UsageError, match=message):
        plan(flags)


def test_a_key_in_the_environment_is_not_dropped_by_headless(plan):
    assert plan("--headless", DESPINA_API_KEY="k").triton.api_key == ["k"]


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--max-model-len 8k", "max_model_len", 8000),
        ("--max-model-len 8K", "max_model_len", 8192),
        ("--max-model-len -1", "max_model_len", None),
        ("--kv-cache-memory-bytes 1.5G", "kv_cache_memory_bytes", 3 * 2**29),
        ("--kv-cache-memory-bytes '500 MB'", "kv_cache_memory_bytes", 500_000_000),
        ("--kv-cache-dtype fp8_e4m3fn", "kv_cache_dtype", "fp8_e4m3"),
        ("--prefill-peers a:1,[::1]:2", "prefill_peers", ["a:1", "[::1]:2"]),
        ("--prefill-peers [::1]:2", "prefill_peers", ["[::1]:2"]),
        ("--runner generate", "runner", "auto"),
        ("--chat-template '{{ messages }}'", "chat_template", "{{ messages }}"),
        ("--generation-config vllm", "generation_config", "vllm"),
        ("""--speculative-config '{"method": "ngram"}'""", "spec_method", "ngram"),
        ("""--speculative-config '{"model": "a/b"}'""", "spec_model", "a/b"),
    ],
)
def test_values_in_vllms_spellings(plan, flags, name, value):
    assert getattr(decoder(plan(flags)), name) == value


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-modules a=x b=y=1",
        "--lora-modules a=x --lora-modules b=y=1",
        """--lora-modules '{"name": "a", "path": "x", "base_model_name": "m"}' b=y=1""",
        """--lora-modules '[{"name": "a", "path": "x"}, {"name": "b", "path": "y=1"}]'""",
        """--lora-modules '{"a": "x", "b": "y=1"}'""",
    ],
)
def test_adapters_in_every_spelling(plan, tmp_path, flags):
    expected = {"a": str(tmp_path / "x"), "b": str(tmp_path / "y=1")}
    assert decoder(plan(flags)).lora_modules == expected


def test_paths_in_a_file_are_found_beside_it_and_then_here(plan, tmp_path):
    Path("etc/model").mkdir(parents=True)
    Path("chat.jinja").touch()
    Path("etc/c.yaml").write_text("model: model\nchat-template: chat.jinja\nuds: socket\n")
    deployment = plan("--config etc/c.yaml")
    assert deployment.models[0].path == str(tmp_path / "etc/model")
    assert decoder(deployment).chat_template == str(tmp_path / "chat.jinja")
    assert deployment.gateway.uds == tmp_path / "etc/socket"


def test_a_variable_gives_one_peer_or_a_size(plan):
    deployment = plan(DESPINA_PREFILL_PEERS="peer:8001", DESPINA_MAX_STORED_RESPONSE_BYTES="1Mi")
    assert decoder(deployment).prefill_peers == ["peer:8001"]
    assert deployment.gateway.max_stored_response_bytes == 2**20


@pytest.mark.parametrize("name", ["chat", "bench"])
def test_a_clients_model_is_an_id_even_if_a_folder_has_that_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    assert validate(ClientSettings, parse([name, "--model", "mine"], {})[1]).model == "mine"


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--config c.yaml", {}),
        ("", {"DESPINA_CONFIG": "c.yaml"}),
        ("", {"DESPINA_MODEL": "org/model"}),
        ("--model org/model", {}),
    ],
)
def test_a_last_value_may_look_like_a_model_if_the_model_is_named(plan, flags, variables, caplog):
    Path("c.yaml").write_text("model: org/model")
    (model,) = plan(f"{flags} --served-model-name chat team/chat", **variables).models
    assert (model.path, model.id, model.aliases) == ("org/model", "chat", ("team/chat",))
    assert not caplog.messages


def test_a_key_that_looks_like_a_model_is_taken_with_a_warning(plan, caplog):
    Path("all/one").mkdir(parents=True)
    assert plan("--models-dir all --api-key a b/c").gateway.api_key == ["a", "b/c"]
    assert not caplog.messages
    assert plan("--api-key a b/c", DESPINA_MODELS_DIR="all").gateway.api_key == ["a", "b/c"]
    assert "--api-key takes several values" in caplog.text and "b/c" not in caplog.text


@pytest.mark.parametrize("release", ["89d91d0", "0a7f6d1"])
def test_a_file_of_a_releases_documented_defaults_is_still_read(plan, pytestconfig, release):
    path = pytestconfig.rootpath / f"tests/data/release_{release}/defaults.yaml"
    assert plan(DESPINA_CONFIG=str(path)).gateway.port == 8080
