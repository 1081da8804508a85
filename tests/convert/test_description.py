import json

from despina.convert import SourceSettings, prepare
from tests.support.tiny import tiny_checkpoint


def test_eos_ids_are_the_union_of_every_files(tmp_path):
    model = tiny_checkpoint(tmp_path, eos_token_id=10)
    generation = {"eos_token_id": [11, 12], "temperature": 0.6}
    # An editor may have put a byte order mark in front.
    (model / "generation_config.json").write_text(json.dumps(generation), "utf-8-sig")
    (model / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')

    manifest = prepare(str(model), SourceSettings()).manifest

    assert manifest.eos_token_ids == [0, 2, 10, 11, 12]
    assert manifest.generation_config == generation


def test_every_kind_of_template_file_is_carried_over(tmp_path):
    model = tiny_checkpoint(tmp_path)
    templates = {
        "chat_template.jinja": "{{ messages }}",
        "chat_template.json": '{"chat_template": "{{ messages }}"}',
        "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    }
    for name, text in templates.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(text)

    folder = prepare(str(model), SourceSettings()).folder

    assert {name: (folder / name).read_text() for name in templates} == templates


def test_the_tokenizer_may_come_from_another_model(tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    other = tiny_checkpoint(tmp_path / "other", sentencepiece=True)
    prepare(str(model), SourceSettings())

    folder = prepare(str(model), SourceSettings(tokenizer=str(other))).folder

    assert (folder / "tokenizer.json").read_text() == (other / "tokenizer.json").read_text()


def test_a_genai_folder_that_asks_for_sampling_gets_it(tmp_path):
    model, search = tiny_checkpoint(tmp_path / "m"), {"do_sample": True, "temperature": 0.6}
    (model / "genai_config.json").write_text(json.dumps({"search": search}))
    assert prepare(str(model), SourceSettings()).manifest.generation_config == search
