"""The scripted model says its scripts, so that the tests that rely on it mean something."""

import pytest
from tokenizers import Tokenizer

from despina.convert import SourceSettings, prepare
from tests.support.forward import Forward
from tests.support.scripted import scripted_checkpoint

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
TOOLS = f"<think>\nHm.\n</think>\n\n{CALL}\n{CALL}\n{CALL}"
SCRIPTS = {"/tools": TOOLS, "/emoji": [b"\xf0\x9f", b"\x99\x82"], "/forever": ["a", "b", ...]}


@pytest.fixture(scope="module")
def reply(tmp_path_factory):
    folder = scripted_checkpoint(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    model = Forward(prepare(str(folder), SourceSettings()), threads=1)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()

    def reply(*messages):
        turns = "".join(f"<|im_start|>user\n{message}<|im_end|>\n" for message in messages)
        prompt = tokenizer.encode(turns + "<|im_start|>assistant\n").ids
        return tokenizer.decode(model.greedy(prompt, 80))

    return reply


def test_each_cue_gives_its_script(reply):
    assert reply("/tools") == TOOLS
    assert reply("/emoji") == "🙂"
    assert reply("/forever") == "ab" * 40
    assert reply("no cue") == ""


@pytest.mark.parametrize("distance", [0, 500, 3900])
def test_the_last_cue_wins_however_far_back_it_is(reply, distance):
    assert reply("/forever", "/tools", "/emoji" + "x" * distance) == "🙂"
    assert reply("x" * distance + "/forever", "/emoji") == "🙂"
