import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.embedding.host import EncoderHost
from despina.errors import RequestError
from despina.settings import DecoderSettings
from tests.support.encoders import WORDS, tiny_encoder, token_vectors, unit


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    prepared = prepare(str(tiny_encoder(tmp_path_factory.mktemp("words"))), SourceSettings())
    yield (host := EncoderHost(prepared.encoder_folder, DecoderSettings(threads=1)))
    host.close()


def texts(*given):
    return np.array([[text] for text in given], object)


def test_a_row_that_fails_the_run_or_gives_nan_harms_no_other(encoder):
    given = (b"red", b"missing", b"nan", b"blue green")
    red, missing, nan, others = (encoder.submit({"text_input": texts(each)}) for each in given)
    assert "cannot read an input" in missing.exception().message
    assert "NaN" in nan.exception().message
    for answer, text in ((red, "red"), (others, "blue green")):
        expected = unit(token_vectors(text).mean(axis=0))
        assert answer.result()["embedding"][0] == pytest.approx(expected, abs=1e-6)


def test_masked_ids_are_dropped_from_either_end(encoder):
    ids, mask = np.array([[0, 2, 4, 3], [2, 5, 3, -1]]), np.array([[0, 1, 1, 1], [1, 1, 1, 0]])
    rows = encoder.read({"input_ids": ids, "attention_mask": mask})
    assert [row.ids for row in rows] == [[2, 4, 3], [2, 5, 3]]


def test_words_beyond_a_long_run_of_spaces_are_still_read(encoder):
    [row] = encoder.read({"text_input": texts(b"red" + b" " * 50_000 + b"blue")})
    assert [WORDS[token] for token in row.ids] == ["[CLS]", "red", "blue", "[SEP]"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one"),
        ({"text_input": texts(b"\xff")}, "UTF-8"),
        ({"text_input": texts(b"red", b"red " * 15)}, "Row 1 has 17 tokens"),
        ({"text_input": texts(b" " * (2**22 + 1))}, "characters"),
        ({"text_input": texts(b"red"), "attention_mask": np.ones((1, 1))}, "goes with input_ids"),
        ({"text_input": texts(b"red"), "truncate_prompt_tokens": np.array([[2]])}, "no room"),
        ({"text_input": texts(b"red"), "text_pair": texts(b"red")}, "takes no pairs"),
        ({"input_ids": np.array([[4]]), "token_type_ids": np.array([[-1]])}, "not be negative"),
        ({"input_ids": np.array([[-1]])}, "token id -1"),
        ({"input_ids": np.array([[4]]), "attention_mask": np.zeros((1, 1))}, "no tokens"),
        ({"input_ids": np.array([[4]]), "attention_mask": np.ones((1, 2))}, "shape of input_ids"),
    ],
)
def test_bad_tensors_are_refused(encoder, inputs, message):
    with pytest.raises(RequestError, match=message):
        encoder.read(inputs)
