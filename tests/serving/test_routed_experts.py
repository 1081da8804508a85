"""`--enable-return-routed-experts`, on a hybrid whose layers 1 and 3 have experts."""

from base64 import b64decode
from io import BytesIO

import numpy as np
import openai
import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.runners import open_runner
from despina.serving.engines import build_engine
from despina.settings import DecoderSettings
from tests.support.direct import Direct
from tests.support.families import POSITIONS, TOKEN_IDS, recording, write_case
from tests.support.server import Server

CASE = "nemotron_h-moe"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_case(tmp_path_factory.mktemp("models") / "mixture", CASE)
    exact = ("--quantization", "none", "--kv-cache-dtype", "float32")
    flags = ("--enable-return-routed-experts", "--max-num-batched-tokens", 100, "--threads", 1)
    with Server(model, *exact, *flags) as server:
        yield server


@pytest.fixture
def complete(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def complete(prompt, max_tokens, stream=False, **fields):
        fields |= {"ignore_eos": True, "return_token_ids": True, "seed": 1}
        return client.completions.create(
            model="mixture", prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=fields
        )

    return complete


def routes_of(choice):
    return np.load(BytesIO(b64decode(choice.routed_experts)))


def test_they_are_the_experts_that_transformers_chooses(complete):
    routes = routes_of(complete(TOKEN_IDS, 1).choices[0])
    assert (routes.shape, routes.dtype) == ((len(TOKEN_IDS), 4, 2), np.uint8)
    assert not routes[:, [0, 2]].any()
    recorded = recording(CASE)["forms"]["published"]["routes"]
    np.testing.assert_array_equal(np.sort(routes[POSITIONS][:, [1, 3]]), np.sort(recorded))


def test_each_reply_has_the_experts_that_its_tokens_get_in_a_prompt(complete):
    for choice in complete(TOKEN_IDS[:20], 9, n=2).choices:
        [reread] = complete(TOKEN_IDS[:20] + choice.token_ids[:-1], 1).choices
        np.testing.assert_array_equal(routes_of(choice), routes_of(reread))


@pytest.mark.parametrize("scores", [{}, {"prompt_logprobs": 0}])
@pytest.mark.parametrize("start", [250, len(TOKEN_IDS)])
def test_they_may_start_later_and_come_with_a_streams_finish(complete, start, scores):
    whole = routes_of(complete(TOKEN_IDS, 3).choices[0])
    *early, last = complete(TOKEN_IDS, 3, True, routed_experts_prompt_start=start, **scores)
    np.testing.assert_array_equal(routes_of(last.choices[0]), whole[start:])
    assert not any(hasattr(chunk.choices[0], "routed_experts") for chunk in early)


def test_a_direct_caller_gets_them_too(server, complete):
    reply = Direct(server, "mixture").generate(TOKEN_IDS[:20], max_tokens=1)
    [choice] = complete(TOKEN_IDS[:20], 1).choices
    assert list(reply["routed_experts"]) == [choice.routed_experts]


def test_a_start_past_the_prompt_is_refused(complete):
    with pytest.raises(openai.BadRequestError, match="routed_experts_prompt_start"):
        complete(TOKEN_IDS[:5], 1, routed_experts_prompt_start=6)


def test_a_dense_model_refuses_the_flag(tiny_model):
    model = prepare(str(tiny_model), SourceSettings())
    settings = DecoderSettings(enable_return_routed_experts=True)
    with pytest.raises(SetupError, match="--enable-return-routed-experts needs a mixture"):
        build_engine(open_runner(model.folder, model.manifest, settings), settings, 300)
