import json
from functools import partial

import anthropic
import openai
import pytest

from tests.support.encoder_cases import write_case
from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.gateway import Client, gateway_client
from tests.support.server import Server
from tests.support.tiny import tiny_checkpoint
from tests.support.tiny_tokenizer import CHATML

#: The SDKs here check every reply against their own types.
STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "long"
    return tiny_checkpoint(folder, max_position_embeddings=65536)


@pytest.fixture(scope="session")
def narrow_server(long_model):
    """Two requests run, three wait, and a long prompt takes minutes."""
    with Server(
        long_model,
        *("--threads", 1, "--max-output-tokens", 65536, "--spec-method", "none"),
        *("--max-num-seqs", 2, "--max-queue-depth", 5, "--max-num-batched-tokens", 2),
        *("--scheduling-policy", "priority", "--max-sessions", 2, "--node-id", "node-7"),
        *("--enable-debug-endpoints", "--kv-cache-memory-bytes", "128MiB"),
    ) as server:
        yield server


@pytest.fixture
async def narrow(narrow_server):
    """A client of that server, which is idle when the test begins."""
    async with Client(narrow_server.url) as client:
        await client.wait_for_status(queue_depth=0, kv_blocks_used=0)
        yield client


@pytest.fixture
def gateway(narrow_server, narrow):
    """`async with gateway(**settings) as client` is another gateway for the same Triton."""
    return partial(gateway_client, narrow_server.grpc_address)


@pytest.fixture(scope="session")
def scripted(scripted_server):
    with openai.OpenAI(base_url=f"{scripted_server.url}/v1", **STRICT) as client:
        yield client


@pytest.fixture(scope="session")
def scripted_anthropic(scripted_server):
    with anthropic.Anthropic(base_url=scripted_server.url, **STRICT) as client:
        yield client


@pytest.fixture(scope="session")
def pieces_server(tmp_path_factory):
    """A SentencePiece model whose template writes BOS. It is impatient, and runs one at a time."""
    model = tiny_checkpoint(
        tmp_path_factory.mktemp("models") / "pieces",
        sentencepiece=True,
        chat_template="{{ bos_token }}" + CHATML,
        max_position_embeddings=65536,
    )
    flags = {
        "--threads": 1,
        "--max-num-seqs": 1,
        "--max-output-tokens": 65536,
        "--sse-keepalive-interval": 0.05,
        "--stalled-reader-timeout": 1,
        "--root-path": "/llm",
    }
    with Server(model, *(word for flag in flags.items() for word in flag)) as server:
        yield server


@pytest.fixture(scope="session")
def retrieval_server(tmp_path_factory, tiny_model):
    """A real embedding model and a real reranker, a tiny classifier named `moods`, and `tiny`."""
    folder = tmp_path_factory.mktemp("retrieval")
    moods = write_case(folder / "moods", "distilbert-classifier")
    models = [{"path": EMBEDDER}, {"path": RERANKER, "quantization": "none"}]
    models += [{"path": str(moods), "quantization": "none"}, {"path": str(tiny_model)}]
    (listing := folder / "models.json").write_text(json.dumps({"models": models}))
    with Server("--models-config", listing, "--threads", 1, all_ports=True) as server:
        yield server
