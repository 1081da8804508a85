import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.errors import ErrorCode, RequestError
from despina.protocol.json_input import (
    MAX_JSON_CONTAINERS,
    MAX_JSON_KEYS,
    MAX_JSON_VALUES,
    parse_json,
)
from despina.protocol.limits import MAX_JSON_DEPTH, MAX_REQUEST_BYTES

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


def refusal(data):
    with pytest.raises(RequestError) as caught:
        parse_json(data, "the body")
    return caught.value


@settings(derandomize=True, max_examples=50, deadline=None)
@given(json_values, st.booleans())
def test_valid_json_is_read_unchanged(value, escaped):
    assert parse_json(json.dumps(value, ensure_ascii=escaped).encode(), "the body") == value


def test_a_byte_order_mark_is_skipped():
    assert parse_json(b'\xef\xbb\xbf{"a": 1}', "the body") == {"a": 1}


@pytest.mark.parametrize(
    ("data", "param", "cause"),
    [
        (b"", None, "Expecting value"),
        (b'{"a": 1,}', None, "line 1 column"),
        (b'{"a": "\xff"}', None, "byte 7 is not UTF-8"),
        (b"9" * 5000, None, "too many digits"),
        (b"[" * 100_000, None, "nested more than 64"),
        (b'{"tools": ' + b"[" * 64 + b"]" * 64 + b"}", "tools", "nested more than 64"),
        (b'{"temperature": NaN}', "temperature", "finite"),
        (b'{"bias": {"7": -Infinity}}', "bias.7", "finite"),
        (b'{"top_p": 1e999}', "top_p", "finite"),
        (b'{"messages": [{"content": "\\ud83d"}]}', "messages.0.content", "surrogate"),
        (b'{"metadata": {"\\udc00": 1}}', "metadata", "surrogate"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_unusable_json_is_refused_with_its_field_and_cause(data, param, cause):
    error = refusal(data)
    assert (error.code, error.param) == (ErrorCode.INVALID_REQUEST, param)
    assert cause in error.message


def test_the_deepest_allowed_nesting_is_read():
    assert parse_json("[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH, "the body")


def test_too_many_bytes_or_values_are_too_large():
    assert refusal(b" " * (MAX_REQUEST_BYTES + 1)).code == ErrorCode.REQUEST_TOO_LARGE
    assert refusal("[" + "[]," * MAX_JSON_VALUES + "0]").code == ErrorCode.REQUEST_TOO_LARGE
    assert "JSON values" in refusal("[" + "0," * MAX_JSON_VALUES + "0]").message
    assert "JSON keys" in refusal("{" + '"":0,' * MAX_JSON_KEYS + '"":0}').message
    assert "objects and arrays" in refusal("[" + "{}," * MAX_JSON_CONTAINERS + "0]").message


def test_punctuation_inside_a_string_is_not_counted_as_values():
    text = '\\"' + "," * (MAX_JSON_VALUES + 1)
    assert parse_json(json.dumps(["\\", text]), "the body") == ["\\", text]
