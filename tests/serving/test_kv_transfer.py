"""Split prefill and decode, between real Tritons."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.direct import Direct, Refused
from tests.support.families import write_case
from tests.support.server import Server, wait_for
from tests.support.tiny import tiny_checkpoint

KEY = "shared-by-both"
FLAGS = ("--headless", "--threads", 1, "--api-key", KEY)


def prompt(seed, length=1500):
    return [3 + (seed + index * index) % 250 for index in range(length)]


def ask(server, token_ids, **options):
    options = {"temperature": 1, "seed": 1, "logprobs": 1, "n": 2, **options}
    return Direct(server, "wide", KEY).generate(token_ids, max_tokens=8, ignore_eos=True, **options)


def status(server):
    return Direct(server, "wide", KEY).status()


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its KV for one prompt takes several pieces."""
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "wide", num_hidden_layers=32)


@pytest.fixture(scope="module")
def prefiller(model):
    # Small steps, so that a prompt is still under way when a test steps in.
    with Server(model, *FLAGS, "--max-num-batched-tokens", 2) as server:
        yield server


def decoding_from(model, peer, *flags):
    return Server(model, *FLAGS, "--prefill-peers", peer.grpc_address, *flags)


@pytest.fixture(scope="module")
def decoder(model, prefiller):
    with decoding_from(model, prefiller) as server:
        yield server


def assert_same_as_unsplit(server, token_ids, reply):
    unsplit = ask(server, token_ids, can_use_pd_separation=False, cache_salt="unsplit")
    assert not unsplit["statistics"]["pd_sep"]
    assert (reply["choices"], reply["logprobs"]) == (unsplit["choices"], unsplit["logprobs"])


def test_a_split_answer_has_the_same_bits(decoder, prefiller):
    reply = ask(decoder, prompt(1), gen_timeline=True)
    assert reply["statistics"]["pd_sep"]
    assert reply["statistics"]["transfer_ms"] > 0
    assert json.loads(reply["timeline"][0])["traceEvents"][1]["args"]["tokens"] == 1500 % 16
    assert 1500 // 16 * status(decoder).block_bytes > 2 * 4 * 2**20
    assert_same_as_unsplit(decoder, prompt(1), reply)
    wait_for(lambda: status(prefiller).num_used_blocks == 0)


def test_cached_blocks_are_not_fetched_and_short_or_scored_prompts_stay_local(decoder):
    ask(decoder, prompt(2, 400), can_use_pd_separation=False)
    longer = ask(decoder, prompt(2, 700))
    assert (longer["statistics"]["pd_sep"], longer["statistics"]["cached_tokens"]) == (True, 400)
    assert_same_as_unsplit(decoder, prompt(2, 700), longer)
    assert not ask(decoder, prompt(2, 800))["statistics"]["pd_sep"]
    assert not ask(decoder, prompt(3, 300), prompt_logprobs=0)["statistics"]["pd_sep"]
    assert status(decoder).totals.remote_prefill_fallbacks == 0


def test_a_request_that_ends_in_mid_transfer_frees_both_sides(decoder, prefiller):
    with frozen(prefiller.stub("wide")), pytest.raises(Refused, match="timeout"):
        ask(decoder, prompt(4), timeout_ms=300)
    assert status(decoder).num_used_blocks == 0
    wait_for(lambda: status(prefiller).num_used_blocks == 0)
    assert ask(decoder, prompt(5, 300))["statistics"]["pd_sep"]


def test_a_peers_backlog_shows_in_its_queue(decoder, prefiller):
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(ask, decoder, prompt(seed, 400)) for seed in (21, 22, 23)]
        wait_for(lambda: status(prefiller).num_waiting)
    assert all(reply.result()["statistics"]["pd_sep"] for reply in replies)


def test_a_peer_with_another_kv_dtype_is_not_believed(model, prefiller):
    with decoding_from(model, prefiller, "--kv-cache-dtype", "int8") as decoder:
        reply = ask(decoder, prompt(6, 300))
        assert not reply["statistics"]["pd_sep"]
        assert status(decoder).totals.remote_prefill_fallbacks == 1
        wait_for(lambda: "--kv-cache-dtype" in decoder.log)


def test_a_stalled_peer_then_a_dead_decode_side(model, prefiller):
    with decoding_from(model, prefiller, "--prefill-timeout", 2) as decoder:
        with frozen(prefiller.stub("wide")):
            reply = ask(decoder, prompt(7, 300))
        assert not reply["statistics"]["pd_sep"]
        assert status(decoder).totals.remote_prefill_fallbacks == 1
        assert_same_as_unsplit(decoder, prompt(7, 300), reply)

        seeds = iter(range(100, 10_000))
        wait_for(lambda: ask(decoder, prompt(next(seeds), 260))["statistics"]["pd_sep"])
        wait_for(lambda: status(prefiller).num_used_blocks == 0)
        with Direct(decoder, "wide", KEY).open(input_ids=prompt(8)):
            wait_for(lambda: status(prefiller).num_used_blocks)
            decoder.triton.kill()
    wait_for(lambda: status(prefiller).num_used_blocks == 0)


def test_a_hybrids_windows_and_state_come_from_the_peer_too(tmp_path):
    model = write_case(tmp_path / "wide", "lfm3")
    with Server(model, *FLAGS) as peer, decoding_from(model, peer) as decoder:
        reply = ask(decoder, prompt(1, 400))
        assert reply["statistics"]["pd_sep"]
        assert_same_as_unsplit(decoder, prompt(1, 400), reply)
        assert ask(decoder, [*prompt(1, 380), 7])["statistics"]["cached_tokens"] == 368
        wait_for(lambda: status(peer).num_used_blocks == 0)


def test_the_peer_dies_in_mid_transfer(decoder, prefiller):
    """It comes last, since it ends the module's prefill side."""
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(ask, decoder, prompt(9))
        wait_for(lambda: status(prefiller).num_used_blocks)
        prefiller.close()
        reply = pending.result()
    assert not reply["statistics"]["pd_sep"]
    assert_same_as_unsplit(decoder, prompt(9), reply)
    assert status(decoder).totals.remote_prefill_fallbacks == 1
    assert status(decoder).num_used_blocks == 0
