import pytest
from pydantic import ValidationError

from despina.errors import explain
from despina.formats.embedding import PoolerConfig
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions, StructuredOutputs

ASSISTANT = {"role": "assistant"}
#: The model, its other fields, a field, two names for it, and two values.
CASES = [
    (GenerationOptions, {}, "max_tokens", ("max_tokens", "max_new_tokens"), (5, 6)),
    (GenerationOptions, {}, "seed", ("seed", "random_seed"), (0, 1)),
    (GenerationOptions, {}, "lora_name", ("lora_name", "adapter_name"), ("a", "b")),
    (StructuredOutputs, {}, "json_schema", ("json", "json_schema"), ({"a": 1}, {"a": 2})),
    (Message, ASSISTANT, "reasoning_content", ("reasoning_content", "reasoning"), ("a", "b")),
    (PoolerConfig, {}, "normalize", ("normalize", "use_activation"), (False, True)),
]


@pytest.mark.parametrize(("model", "rest", "field", "names", "values"), CASES)
def test_names_that_agree_or_are_left_empty_are_one_field(model, rest, field, names, values):
    value = values[0]
    for pair in [(value, value), (None, value), (value, None), ("", value)]:
        given = rest | dict(zip(names, pair, strict=True))
        assert getattr(model.model_validate(given), field) == value


@pytest.mark.parametrize(("model", "rest", "field", "names", "values"), CASES)
def test_names_that_disagree_are_both_named(model, rest, field, names, values):
    with pytest.raises(ValidationError) as refusal:
        model.model_validate(rest | dict(zip(names, values, strict=True)))
    assert explain(refusal.value).message.startswith("'{}' and '{}' are two names".format(*names))


def test_a_guided_field_is_refused_beside_either_name_of_its_successor():
    for name in ("structured_outputs", "guided_decoding"):
        with pytest.raises(ValidationError, match=f"either {name} or a guided_ field"):
            GenerationOptions.model_validate({name: {"regex": "a"}, "guided_regex": "b"})
