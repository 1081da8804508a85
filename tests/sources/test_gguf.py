"""The ways to name a GGUF model: a file, a part of one, a folder, or a hub id with a tag."""

import shutil

import numpy as np
import pytest

from despina.convert import SourceSettings, default_model_id, prepare
from despina.errors import SetupError
from despina.sources.gguf import GgufSource
from despina.sources.source import FolderSource
from tests.models.readers.test_gguf import logits
from tests.support.gguf_files import converted, rewrite
from tests.support.hub import MODEL


@pytest.fixture
def model(tmp_path):
    return converted(tmp_path / "files")


@pytest.fixture
def parts(model):
    rewrite(model, model.with_name("split.gguf"), split_max_tensors=8)
    return sorted(model.parent.glob("split-*"))


def open_model(name, **settings):
    return prepare(str(name), SourceSettings(**settings))


def refusal(name, **settings):
    with pytest.raises(SetupError) as caught:
        open_model(name, **settings)
    return str(caught.value)


def test_a_file_is_named_after_itself_and_its_neighbours_play_no_part(model):
    first = open_model(model)
    model.with_name("config.json").write_text("not JSON")
    assert open_model(model) == first
    assert first.model_id == default_model_id(str(model)) == "smollm2"


def test_a_file_with_no_suffix_as_ollama_keeps_it(model):
    assert open_model(model.rename(model.with_name("sha256-ab"))).model_id == "sha256-ab"


def test_any_part_of_a_split_file_names_all_of_it(model, parts):
    assert np.array_equal(logits(parts[0]), logits(model))
    assert open_model(parts[1]) == open_model(parts[0])
    assert default_model_id(str(parts[0])) == open_model(parts[0]).model_id == "split"


def test_a_part_that_is_missing_or_wrong_is_named(parts):
    parts[2].replace(parts[1])
    assert f"{parts[2].name}' is missing" in refusal(parts[0])
    shutil.copyfile(parts[1], parts[2])
    assert f"{parts[1]} is damaged or cut short (it is not part 2" in refusal(parts[0])


def test_a_folder_stands_for_its_only_model(model):
    model.with_name("mmproj-F16.gguf").write_text("a vision tower")
    assert open_model(model.parent).model_id == "files"
    shutil.copyfile(model, model.with_name("other.gguf"))
    assert "several GGUF files: 'other.gguf', 'smollm2.gguf'. Name one" in refusal(model.parent)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    assert "There is no file 'missing.gguf'" in refusal("missing.gguf")


@pytest.mark.parametrize("option", ["onnx_file", "revision", "logits_model"])
def test_an_option_that_does_not_apply_is_refused(model, option):
    assert f"--{option.replace('_', '-')}" in refusal(model, **{option: "x"})


@pytest.fixture
def repository(hub, model, parts):
    hub.files = {f"tiny-{tag}.gguf": model.read_bytes() for tag in ("Q4_K_M", "BF16", "F16")}
    hub.files |= {f"Q8_0/tiny-Q8_0{part.name[5:]}": part.read_bytes() for part in parts}
    hub.files |= {"mmproj-F16.gguf": b"a vision tower", "README.md": b""}
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        (":Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("", ["tiny-Q4_K_M.gguf"]),
        (":f16", ["tiny-F16.gguf"]),
        (":tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        (":Q8_0", [f"Q8_0/tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]),
    ],
)
def test_a_tag_downloads_only_its_own_files(repository, tag, files):
    assert open_model(MODEL + tag).model_id == default_model_id(MODEL + tag) == MODEL + tag
    assert repository.downloads == files
    repository.requests.clear()
    open_model(MODEL + tag)
    assert repository.requests == []


def listing(*stems):
    return [f"{stem}.gguf" for stem in stems]


# The layouts of ggml-org's, StepFun's and Unsloth's repositories, as llama.cpp's tests record them.
DRAFTS = ("mtp-m-BF16", "mtp-m-Q4_0", "mtp-m-Q8_0", "dflash-m-Q8_0", "eagle3-m-Q8_0")
GEMMA = listing("m-BF16", "m-Q4_K_M", "m-Q8_0", "mmproj-m-Q8_0", *DRAFTS)
DEEPSEEK = listing("m-MXFP4", "dspark-m-BF16", "dspark-m-MXFP4")
STEP = listing("m-mtp-Q8_0", "Q3_K_M/m-Q3_K_M", "Q8_0/m-Q8_0-00001-of-00001")
UNSLOTH = listing("m-UD-Q8_K_XL", "mmproj-BF16", "m-MTP-BF16")


def choose(tmp_path, files, tag):
    return GgufSource.chosen_from(FolderSource(tmp_path, files), tag).files[0]


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        (GEMMA, None, "m-Q4_K_M"),
        (GEMMA, "Q8_0", "m-Q8_0"),
        (listing("m-BF16", "m-Q4_0", "m-Q8_0", *DRAFTS), None, "m-Q8_0"),
        (DEEPSEEK, None, "m-MXFP4"),
        (DEEPSEEK, "mxfp4", "m-MXFP4"),
        (STEP, None, "Q8_0/m-Q8_0-00001-of-00001"),
        (STEP, "Q8_0", "Q8_0/m-Q8_0-00001-of-00001"),
        (UNSLOTH, None, "m-UD-Q8_K_XL"),
        (UNSLOTH, "Q8_K_XL", "m-UD-Q8_K_XL"),
        (listing("m.f16", "m.IQ4_XS", "m.Q4_K_S", "m.Q4_0", "m.Q2_K"), None, "m.Q4_0"),
        (listing("m-mtp-q4_k_m", "m-mtp-q8_0"), None, "m-mtp-q4_k_m"),
    ],
)
def test_the_model_is_told_from_its_drafts_and_has_a_usual_quantization(
    tmp_path, files, tag, chosen
):
    for order in (files, files[::-1]):
        assert choose(tmp_path, order, tag) == f"{chosen}.gguf"


@pytest.mark.parametrize(
    ("files", "tag", "problem"),
    [
        (GEMMA, "Q4_0", "no 'Q4_0', but these"),
        (DEEPSEEK, "BF16", "no 'BF16', but these"),
        (listing("one-Q8_0", "other.Q8_0"), None, "several GGUF files"),
    ],
)
def test_neither_a_draft_nor_a_guess_stands_in_for_the_model(tmp_path, files, tag, problem):
    with pytest.raises(SetupError, match=problem):
        choose(tmp_path, files, tag)


def test_a_tag_that_is_not_there_lists_those_that_are(repository):
    assert "no 'Q4_K', but these GGUF files: 'Q8_0/tiny" in refusal(f"{MODEL}:Q4_K")
    assert repository.downloads == []


def test_a_tag_on_a_checkpoint_is_refused(hub):
    assert "has no GGUF model. Leave out ':Q4_K_M'" in refusal(f"{MODEL}:Q4_K_M")


def test_a_downloaded_file_converts_while_the_hub_is_down(repository, tmp_path):
    open_model(f"{MODEL}:F16")
    shutil.rmtree(tmp_path / "cache")
    repository.outage = 503
    assert open_model(f"{MODEL}:F16").manifest.model_type == "llama"
