"""The SDKs here check every reply against their own types."""

import anthropic
import openai
import pytest

from tests.support.server import Server
from tests.support.tiny import tiny_checkpoint
from tests.support.tiny_tokenizer import CHATML

STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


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
