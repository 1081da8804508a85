"""What a release stored must be served, unchanged, by every later one.

Each folder was written by its commit's own code, and the answers are what that commit then said.
Never write them again. A new format adds a folder of its own.
"""

import json
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from despina import LLM
from despina.convert import SourceSettings, prepare
from despina.supervisor.triton import Triton
from tests.support.encoders import cosine, token_vectors, unit
from tests.support.exports import EXPORTS
from tests.support.forward import Forward
from tests.support.ports import triton_on_free_ports
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import SCRIPTS
from tests.support.server import Server, run_despina
from tests.support.user_repository import add_python_model

FIRST = Path(__file__).parents[1] / "data/format_1"
FIRST_ANSWERS = json.loads((FIRST / "answers.json").read_text())
RELEASE = Path(__file__).parents[1] / "data/release_89d91d0"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
SECOND = Path(__file__).parents[1] / "data/release_0a7f6d1"
SECOND_ANSWERS = json.loads((SECOND / "answers.json").read_text())
COMPANIONS = {"seeing": ["seeing_vision"], "attached": ["own"]}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    models = shutil.copytree(RELEASE / "models", tmp_path_factory.mktemp("stored") / "models")
    shutil.copytree(FIRST, models, dirs_exist_ok=True)
    add_python_model(models / "own", EXPORTS / "llama-with-past/model.onnx")
    return models


@pytest.fixture(scope="module")
def triton(repository):
    """It loads each model with the config and the script that were stored."""
    triton = Triton(repository, triton_on_free_ports(all_ports=True))
    yield triton
    triton.kill()


def generate(triton, name, body):
    url = f"http://{triton.settings.http_address}/v2/models/{name}/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


@pytest.mark.parametrize("name", FIRST_ANSWERS)
def test_it_opens_and_gives_the_recorded_tokens(name):
    answer = FIRST_ANSWERS[name]
    model = Forward(prepare(str(FIRST / name), SourceSettings()), threads=1)
    assert model.greedy(answer["prompt_ids"], len(answer["output_ids"])) == answer["output_ids"]


@pytest.mark.parametrize("name", [*ANSWERS, "embedding"])
def test_serve_takes_it_as_it_is(repository, name):
    prepared = prepare(str(repository / name), SourceSettings())
    assert (prepared.model_id, prepared.repository) == (name, repository)


def test_triton_serves_the_first_one(triton):
    answer = FIRST_ANSWERS["llama-int8"]
    options = {"temperature": 0, "max_tokens": len(answer["output_ids"])}
    body = {"text_input": answer["prompt"], "sampling_parameters": json.dumps(options)}
    triton.load_decoder("llama-int8")
    assert generate(triton, "llama-int8", body)["text_output"] == answer["prompt"] + answer["text"]


@pytest.mark.parametrize("name", ANSWERS)
def test_triton_gives_the_answer_that_the_release_gave(triton, name):
    for companion in COMPANIONS.get(name, []):
        triton.load(companion)
    triton.load_decoder(name)
    reply = generate(triton, name, ANSWERS[name]["request"])
    assert reply["text_output"] == ANSWERS[name]["text_output"]


def test_triton_serves_the_embedding_model(triton):
    triton.load("embedding_encoder")
    triton.load_decoder("embedding")
    reply = generate(triton, "embedding_encoder", {"text_input": "red blue"})
    assert reply["embedding"] == pytest.approx(
        unit(token_vectors("red blue").mean(axis=0)), abs=1e-6
    )
    direct = generate(triton, "embedding", {"embedding_request": '{"input": "red blue"}'})
    assert json.loads(direct["text_output"]) == pytest.approx(reply["embedding"])


@pytest.mark.parametrize("name", SECOND_ANSWERS)
def test_the_second_releases_models_give_its_numbers(name):
    path, answer = str(SECOND / "models" / name), SECOND_ANSWERS[name]
    if "vector" in answer:
        with LLM(path, threads=1) as llm:
            assert cosine(llm.embed(answer["text"])[0], answer["vector"]) > 0.9995
    else:
        ids = answer["prompt_ids"]
        rows = Forward(prepare(path, SourceSettings()), threads=1).logprobs(ids)
        errors = abs(rows[range(len(ids) - 1), ids[1:]] - answer["logprobs"])
        assert errors.mean() < 0.05 * np.std(answer["logprobs"])  # Other CPUs round otherwise.


def test_the_second_releases_config_responses_and_batch_go_on(tmp_path):
    home = shutil.copytree(SECOND, tmp_path / "home")
    scripted_checkpoint(tmp_path / "tmp/scripted", SCRIPTS | {"/forever": "At last."})
    recorded, begun = json.loads((home / "responses.json").read_text()), home / "out.jsonl"
    last, earlier = recorded["stored"][-1], begun.read_text()

    with Server("--config", "despina.yaml", cwd=home) as server:
        for stored in recorded["stored"]:
            assert stored.items() <= server.get(f"/v1/responses/{stored['id']}")[1].items()
        _, reply = server.post("/v1/responses", input="/hello", previous_response_id=last["id"])
        assert reply["usage"]["input_tokens"] == pytest.approx(recorded["next_input_tokens"], 0.2)

        batch = run_despina("run-batch", "--url", server.url, "-i", home / "in.jsonl", "-o", begun)
        assert server.post("/v1/completions", model="hybrid", prompt="a", max_tokens=1)[0] == 200

    assert batch.returncode == 0 and earlier.count("\n") == 3
    added = begun.read_text().removeprefix(earlier).splitlines()
    assert [json.loads(line)["custom_id"] for line in added] == ["3", "4"]
