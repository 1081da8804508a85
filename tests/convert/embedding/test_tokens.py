import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from despina.convert import SourceSettings
from despina.convert.embedding.tokens import write_tokenizer
from despina.errors import SetupError
from despina.sources.source import FolderSource
from tests.support.encoders import REFERENCE


def tokenizer_of(folder, **config):
    shutil.copy(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"), folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "out").mkdir()
    return write_tokenizer(FolderSource(folder), SourceSettings(), "", "bert", folder / "out")


def test_a_bert_with_only_vocab_txt_gives_the_recorded_ids(tmp_path):
    tokenizer, cases = tokenizer_of(tmp_path), REFERENCE["cases"]
    assert [tokenizer.encode(case["text"]) for case in cases] == [case["ids"] for case in cases]


def test_a_cased_one_keeps_its_capitals(tmp_path):
    tokenizer = tokenizer_of(tmp_path, do_lower_case=False)
    assert tokenizer.encode("Paris", add_special_tokens=False) == tokenizer.ids_of(["[UNK]"])


def test_another_tokenizers_vocab_txt_is_not_taken_for_berts(tmp_path):
    with pytest.raises(SetupError, match="has no tokenizer"):
        tokenizer_of(tmp_path, tokenizer_class="BertJapaneseTokenizer")
