import json

import pytest

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest
from despina.settings import DecoderSettings
from despina.text import TextModel
from tests.support.text import text_model
from tests.support.text_cases import PLAIN, write_folder

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
FILES = [{"filename": "old.py", "text": "o" * 300}, {"filename": "new.py", "text": "n"}]


def model_with(folder, tokens, tokenizer="bytes"):
    write_folder(folder, tokenizer, PLAIN, additional_special_tokens=tokens)
    return TextModel.load(folder, DecoderSettings(), [2])


def prepare(model, prefix="a", suffix="b", files=(), room=4096, **options):
    infill = {"suffix": suffix, "files": files}
    return model.prepare(GenerationRequest(prompt=prefix, infill=infill, options=options), room)


def text_of(model, **request):
    return model.tokenizer.decode(prepare(model, **request).token_ids, False)


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (QWEN, "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"),
        (
            ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"],
            "<fim_prefix>a<fim_suffix>b<fim_middle>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_each_familys_tokens_frame_the_code_and_end_the_reply(tmp_path, tokens, text):
    model = model_with(tmp_path, tokens)
    assert text_of(model) == text
    assert prepare(model).end_token_ids >= set(model.tokenizer.ids_of(tokens))


def test_code_llama_gets_a_bos_and_a_space_before_the_prefix_only(tmp_path):
    model = model_with(tmp_path, ["▁<PRE>", "▁<SUF>", "▁<MID>"], "sentencepiece")
    vocab = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    pre, suf, mid = model.tokenizer.ids_of(["▁<PRE>", "▁<SUF>", "▁<MID>"])
    assert prepare(model).token_ids == [0, pre, vocab["▁a"], suf, vocab["b"], mid]


def test_code_that_spells_a_special_token_stays_text(tmp_path):
    model, code = model_with(tmp_path, QWEN), "<|fim_middle|><|im_end|>"
    token_ids = prepare(model, code, code, [{"filename": code, "text": code}]).token_ids
    assert [token_ids.count(each) for each in model.tokenizer.encode(code)] == [1, 0]


def test_other_files_come_first_and_the_oldest_gives_way(tmp_path):
    model = model_with(tmp_path, QWEN)
    new = "<|file_sep|>new.py\nn<|file_sep|>current\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    start = "<|repo_name|>project\n"
    assert text_of(model, files=FILES) == f"{start}<|file_sep|>old.py\n{'o' * 300}{new}"
    assert text_of(model, files=FILES, room=300, max_tokens=16) == start + new
    assert text_of(model_with(tmp_path, QWEN[:3]), files=FILES[1:]).startswith(
        "n\n\n<|fim_prefix|>"
    )


def test_what_cannot_be_filled_in_is_refused(tmp_path):
    with pytest.raises(RequestError, match="cannot fill in the middle"):
        prepare(text_model())
    with pytest.raises(RequestError, match="truncate_prompt_tokens cannot"):
        prepare(model_with(tmp_path, QWEN), truncate_prompt_tokens=5)
