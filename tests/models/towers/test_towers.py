"""Every family that sees, from a caller's file to its logits, in the test's own process."""

import itertools
import json
import shutil
from contextlib import ExitStack
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from despina.errors import RequestError
from despina.llm import LLM
from despina.media.host import VisionHost
from despina.models.towers import TOWER_FAMILIES
from despina.protocol.calls import Tokenize
from despina.settings import DecoderSettings
from tests.support.pictures import (
    as_base64,
    as_embeds,
    as_video,
    asking,
    image_part,
    noise,
    video_part,
)
from tests.support.sounds import audio_part, wav
from tests.support.towers import (
    FRAME_RATE,
    IMAGE,
    PROMPTS,
    TOWERS,
    Sound,
    Video,
    recording,
    write_seeing,
)

EXACT = {"quantization": "none", "kv_cache_dtype": "float32"}
#: Between them: rope positions on a hybrid, deepstack, tokens that see each other, rows in pieces.
UNUSUAL = ["qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4", "mistral3"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_seeing(tmp_path_factory.mktemp("towers") / name, name))


@pytest.fixture
def start(checkpoint):
    with ExitStack() as stack:
        yield lambda name, **settings: stack.enter_context(
            LLM(checkpoint(name), threads=1, **{"max_model_len": 1024} | settings)
        )


def chat(parts):
    def sent(part):
        if isinstance(part, Sound):
            return audio_part(wav(part.samples))
        return video_part(as_video(part.frames, FRAME_RATE)) if isinstance(part, Video) else part

    return asking(*map(sent, parts))


def answer(llm, *chats, **options):
    options = {"max_tokens": 3, "temperature": 0, "logprobs": 5, "ignore_eos": True} | options
    return llm.chat(chats, return_timings=True, **options)


def scores(reply):
    return [[each.logprob for each in top.values()] for top in reply.outputs[0].logprobs]


def num_runs(llm):
    return llm._decoder._decoder.status().totals.encoded_tiles


def test_every_family_has_a_case():
    tried = {case.config["model_type"] for case in TOWERS.values()}
    assert TOWER_FAMILIES.keys() - tried == {"idefics3"}  # tests/serving has that one.


@pytest.mark.parametrize("name", TOWERS)
def test_prompts_and_logprobs_are_those_of_transformers(start, name):
    llm = start(name, **EXACT)
    for title, parts in TOWERS[name].prompts.items():
        [reply], right = answer(llm, chat(parts)), recording(name)[title]
        assert reply.prompt_token_ids == right["prompt_ids"], title
        assert reply.outputs[0].token_ids == right["output_ids"], title
        np.testing.assert_allclose(scores(reply), right["top_logprobs"], atol=2e-4, err_msg=title)


@pytest.mark.parametrize("name", [*UNUSUAL, "gemma4-e"])
def test_the_same_bits_however_the_work_is_divided(start, name):
    chats = [*map(chat, TOWERS[name].prompts.values()), asking("Only text " * 9)]
    options = {"max_tokens": 16, "logit_bias": {50: 100, 51: 100}}  # So that drafts are found.
    plain = start(name, spec_method="none")
    alone = [answer(plain, each, **options)[0] for each in chats]
    again = answer(plain, *chats, **options)
    assert all(reply.timings["cached_tokens"] for reply in again)

    # Its steps are shorter than an image.
    crowded = start(name, max_num_batched_tokens=23, spec_tokens=3)
    service, steps = crowded._decoder._decoder, itertools.count()
    scheduler = service._model.engine.scheduler
    service._loop.after_step = lambda: next(steps) in (2, 7, 20) and scheduler.preempt_all()
    together = answer(crowded, *chats * 2, **options)
    totals = crowded._decoder._decoder.status().totals
    assert totals.preemptions and totals.drafts_offered
    assert [*map(scores, again + together)] == [*map(scores, alone)] * 3


@pytest.mark.parametrize("name", [*UNUSUAL, "gemma4-e"])
def test_a_next_turn_runs_neither_the_tower_nor_the_old_tokens(start, name):
    llm = start(name, mm_processor_cache_gb=0)
    medium = Sound(30_000) if name == "gemma4-e" else noise(60, 40)
    first = chat([medium, "What is it, and what would you say that it is good for?"])
    [reply], runs = answer(llm, first), num_runs(llm)
    second = [*first, {"role": "assistant", "content": "Noise."}, *asking("Why?")]
    [warm] = answer(llm, second)
    assert num_runs(llm) == runs == 1
    assert warm.timings["cached_tokens"] > len(reply.prompt_token_ids) - 33
    assert scores(answer(llm, second, cache_salt="cold")[0]) == scores(warm)
    assert num_runs(llm) == 2


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "mistral3", "lfm2_vl"])
def test_size_options_choose_the_number_of_tokens(start, name):
    llm = start(name, max_model_len=8192)
    place = llm._decoder._decoder._result_of

    def count(edges=(400, 300), detail="auto", **options):
        part = image_part(noise(*edges), detail=detail, preprocess_config=options)
        request = {"messages": asking(part)}
        return place(Tokenize(request=request)).token_ids.count(IMAGE)

    unit = 32 if name == "lfm2_vl" else 8
    assert count(width=3 * unit, height=2 * unit) == 6
    assert count((300, 200), size={"longest_edge": 3 * unit}) == 6
    assert count((300, 200), width=3 * unit) == 6
    assert 4 <= count(max_pixels=7 * unit**2) <= 7
    # Gemma 4 fills its budget in any case.
    assert count((8, 8), min_pixels=25 * unit**2) == (11**2 if name == "gemma4" else 25)
    assert count(max_pixels=1) == 1
    large = {"edges": (1100, 700), "min_pixels": 600**2} if name != "lfm2_vl" else {}
    assert count(detail="low", **large) < count(detail="high", **large)
    for size in [(1, 1), (3000, 1), (1, 3000)]:
        assert 0 < count(size) < 1200


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mistral3"])
def test_a_ready_embedding_stands_in_for_its_picture(start, checkpoint, name):
    llm, picture = start(name), noise(50, 30)
    prepared = prepare(str(checkpoint(name)), SourceSettings())
    host = VisionHost(prepared.repository / prepared.vision_model / "1", DecoderSettings(threads=1))
    given = host.run(bool, {"image": np.array([as_base64(picture).encode()], object)})
    part = {"type": "image_embeds", "image_embeds": as_embeds(given["image_embeds"])}
    [ready] = answer(llm, asking(part | {"image_grid": given["image_grids"][0].tolist()}, "Hi"))
    assert num_runs(llm) == 0
    assert scores(ready) == scores(answer(llm, asking(picture, "Hi"))[0])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4-e"])
def test_at_four_bits_another_medium_changes_the_logprobs_the_same_way(start, name):
    """Rounding moves a random model's few best logprobs about as far as another picture does."""

    def distributions(**settings):
        chats = [chat(PROMPTS[title]) for title in TOWERS[name].prompts]
        replies = answer(start(name, max_logprobs=-1, **settings), *chats, logprobs=-1)
        firsts = (reply.outputs[0].logprobs[0] for reply in replies)
        return np.array([[top[id].logprob for id in sorted(top)] for top in firsts])

    rounded, exact = distributions(quantization="int4"), distributions(**EXACT)
    correlations = [
        np.corrcoef(rounded[one] - rounded[other], exact[one] - exact[other])[0, 1]
        for one, other in combinations(range(len(exact)), 2)
    ]
    assert min(correlations) > 0 and np.mean(correlations) > 0.3


def test_a_tower_is_not_opened_until_its_medium_comes(start):
    llm = start("gemma4-e")
    towers = llm._decoder._decoder._model.media.towers
    for part, opened in [("Hello", []), (noise(20, 20), ["image"]), (Sound(1), ["image", "audio"])]:
        answer(llm, chat([part]))
        assert [kind for kind, tower in towers.items() if "_session" in vars(tower)] == opened


def test_a_long_recording_is_heard_whole_as_clips_of_30_seconds(start):
    llm, samples = start("gemma4-e", max_model_len=900), Sound(500_000).samples
    clips = [audio_part(wav(each)) for each in np.split(samples, [480_000])]
    [whole] = answer(llm, asking(audio_part(wav(samples))), cache_salt="apart")
    assert scores(whole) == scores(answer(llm, asking(*clips))[0])
    for data, says in [(wav(np.tile(samples, 2)), "context length"), (b"RIFF" * 9, "damaged")]:
        with pytest.raises(RequestError, match=says):
            answer(llm, asking(audio_part(data)))


@pytest.mark.parametrize("fault", ["per_dim_scale", "preemphasis"])
def test_an_audio_tower_that_we_would_misread_leaves_the_model_its_sight(tmp_path, caplog, fault):
    shapes = {k: v for k, v in recording("gemma4-e")["shapes"].items() if fault not in k}
    folder = write_seeing(tmp_path / "deaf", "gemma4-e", shapes)
    (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": {fault: 0.97}}))
    manifest = prepare(str(folder), SourceSettings()).manifest
    assert (manifest.vision.audio, manifest.skipped_towers) == (None, ["audio"])
    assert fault in caplog.text


def test_kv_on_disk_is_not_shared_with_a_model_that_has_another_tower(vision_model, tmp_path):
    other = shutil.copytree(vision_model, tmp_path / "other" / vision_model.name)
    weights = load_file(other / "model.safetensors")
    turned = {name: -values for name, values in weights.items() if "connector" in name}
    save_file(weights | turned, other / "model.safetensors")

    def num_cached(model):
        offloading = {"kv_offloading_size": 1, "kv_offloading_dir": str(tmp_path / "kv")}
        with LLM(model, threads=1, **offloading) as llm:
            return answer(llm, asking(noise(20, 10)))[0].timings["cached_tokens"]

    assert num_cached(vision_model) == 0 < num_cached(vision_model)
    assert num_cached(other) == 0


def test_a_limit_of_no_videos_or_recordings_refuses_them_and_takes_images(start):
    llm = start("gemma4-e", limit_mm_per_prompt='{"image": 1, "video": 0, "audio": 0}')
    assert answer(llm, asking(noise(8, 8)))
    for refused in (PROMPTS["video"], [Sound(800)], [noise(8, 8), noise(8, 8)]):
        with pytest.raises(RequestError, match="--limit-mm-per-prompt"):
            answer(llm, chat(refused))
