"""Repositories that format version 1 wrote must be served, unchanged, by every later release.

Never write tests/data/format_1 again. A new format adds a folder of its own.
"""

import json
import shutil
import urllib.request
from pathlib import Path

import pytest

from despina.convert import SourceSettings, prepare
from despina.supervisor.triton import Triton
from tests.support.forward import Forward
from tests.support.ports import triton_on_free_ports

STORED = Path(__file__).parents[1] / "data/format_1"
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_it_opens_and_gives_the_recorded_tokens(name):
    answer = ANSWERS[name]
    model = Forward(prepare(str(STORED / name), SourceSettings()), threads=1)
    assert model.greedy(answer["prompt_ids"], len(answer["output_ids"])) == answer["output_ids"]


def test_triton_serves_it_with_its_own_config_and_script(tmp_path):
    answer = ANSWERS["llama-int8"]
    options = {"temperature": 0, "max_tokens": len(answer["output_ids"])}
    body = {"text_input": answer["prompt"], "sampling_parameters": json.dumps(options)}
    triton = Triton(shutil.copytree(STORED, tmp_path / "models"), triton_on_free_ports())
    try:
        triton.load_decoder("llama-int8")
        url = f"http://{triton.settings.http_address}/v2/models/llama-int8/generate"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
            assert json.load(response)["text_output"] == answer["prompt"] + answer["text"]
    finally:
        triton.kill()
