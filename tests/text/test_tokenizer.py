import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.errors import SetupError
from despina.text import Tokenizer
from tests.support.text import recording, text_model
from tests.support.text_cases import CONFIG_TEXTS, CONFIGS, PLAIN, TEXTS, TOKENIZERS, write_folder


@pytest.mark.parametrize("name", TOKENIZERS)
def test_texts_are_encoded_and_decoded_as_in_transformers(name):
    tokenizer = text_model(name).tokenizer
    for text, recorded in zip(TEXTS, recording()["texts"][name], strict=True):
        assert tokenizer.encode(text) == recorded["ids"]
        assert tokenizer.decode(recorded["ids"]) == recorded["decoded"]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_configs_keys_mean_what_they_do_in_transformers(tmp_path, name):
    spec, model_type, keys = CONFIGS[name]
    tokenizer = Tokenizer.load(write_folder(tmp_path, spec, PLAIN, **keys), model_type)
    assert list(map(tokenizer.encode, CONFIG_TEXTS)) == recording()["configs"][name]


@pytest.mark.parametrize("name", ["bytes", "sentencepiece", "metaspace"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_the_bytes_of_the_tokens_spell_the_text(name, text):
    tokenizer = text_model(name).tokenizer
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_inner(text))) == text.encode()


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
def test_a_bad_word_is_spelled_with_and_without_a_space(name):
    model = text_model(name)
    spellings = [b"".join(map(model.tokenizer.token_bytes, w)) for w in model.word_token_ids("the")]
    assert spellings == [b"the", b" the"]


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_was_cut_short_is_named(tmp_path, file):
    path = write_folder(tmp_path, "bytes", PLAIN) / file
    path.write_text(path.read_text()[:100])
    with pytest.raises(SetupError, match=f"{file}.*Download it again"):
        Tokenizer.load(tmp_path)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"no tokenizer\.json"):
        Tokenizer.load(tmp_path)
