"""Decoders that reach their logits model by name, all in one real Triton."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from despina.convert import SourceSettings, link_model, prepare
from despina.convert.existing import add_decoder
from despina.settings import DecoderSettings
from despina.supervisor.triton import Triton
from tests.support.exports import (
    EXPORTS,
    TOKENIZER,
    completions,
    export_folder,
    take_logits_to_keep,
)
from tests.support.forward import Forward
from tests.support.ports import triton_on_free_ports
from tests.support.user_repository import add_python_model, widen_logits

SETTINGS = DecoderSettings(threads=1)
BY_BLS = DecoderSettings(threads=1, runner="bls")


@pytest.fixture(scope="module")
def triton(tmp_path_factory, tiny_model):
    scratch, models = tmp_path_factory.mktemp("graphs"), tmp_path_factory.mktemp("models")
    no_cache = widen_logits(onnx.load(EXPORTS / "llama-no-cache/model.onnx"), 32_000)
    onnx.save(no_cache, scratch / "no_cache.onnx")
    add_python_model(models / "no_cache", scratch / "no_cache.onnx")
    add_python_model(models / "with_past", EXPORTS / "llama-with-past/model.onnx", max_batch_size=2)
    for name in ("no_cache", "with_past"):
        source = SourceSettings(tokenizer=str(TOKENIZER), logits_model=name)
        add_decoder(models, source, None, SETTINGS)

    genai = export_folder("qwen3-genai", scratch / "genai", take_logits_to_keep)
    rewritten = link_model(prepare(str(genai), SourceSettings()), models, "genai", BY_BLS)
    assert rewritten.manifest.runner == "paged"
    link_model(prepare(str(tiny_model), SourceSettings()), models, "checkpoint", BY_BLS)
    with Triton(models, triton_on_free_ports(all_ports=True)) as triton:
        yield triton


def generate(triton, decoder, prompt):
    options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    body = json.dumps({"text_input": prompt, "parameters": options}).encode()
    url = f"http://{triton.settings.http_address}/v2/models/{decoder}/generate"
    with urllib.request.urlopen(url, body, timeout=60) as response:
        return json.load(response)


def assert_matches_transformers(triton, decoder, export):
    cases = completions(export) * 2
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = pool.map(lambda case: generate(triton, decoder, case["prompt"]), cases)
    assert [reply["output_ids"] for reply in replies] == [case["output_ids"] for case in cases]


def test_a_decoder_may_load_before_its_logits_model(triton):
    assert triton.load_decoder("no_cache_decoder").runner == "bls"
    with pytest.raises(urllib.error.HTTPError) as failure:
        generate(triton, "no_cache_decoder", "Hi")
    assert "The logits model 'no_cache' failed" in json.load(failure.value)["error"]

    triton.load("no_cache")
    assert_matches_transformers(triton, "no_cache_decoder", "llama")


@pytest.mark.parametrize(
    ("decoder", "logits_model", "export"),
    [("with_past_decoder", "with_past", "llama"), ("genai", "genai_logits", "qwen3")],
)
def test_the_past_travels_with_each_call(triton, decoder, logits_model, export):
    triton.load(logits_model)
    assert triton.load_decoder(decoder).runner == "bls"
    assert_matches_transformers(triton, decoder, export)


def test_a_checkpoint_says_the_same_through_its_own_logits_model(triton, tiny_model):
    triton.load("checkpoint_logits")
    assert triton.load_decoder("checkpoint").runner == "bls"
    reply = generate(triton, "checkpoint", "Hello there")
    paged = Forward(prepare(str(tiny_model), SourceSettings()))
    assert reply["output_ids"] == paged.greedy(reply["prompt_token_ids"], 12)
