import tracemalloc

import numpy as np
import pytest

from despina.speech.recording import open_recording
from tests.support.sounds import wav
from tests.support.speech import CASES, RATE, SAMPLE, chirps, recorded


@pytest.mark.parametrize("name", CASES)
def test_the_features_are_those_of_transformers(name):
    with open_recording(wav(CASES[name].samples), 80) as recording:
        assert recording.seconds == pytest.approx(CASES[name].seconds)
        windows = [recording.features(at) for at in range(0, recording.num_frames, 3000)]
    whole = np.hstack(windows)[:, : max(3000, recording.num_frames)]
    np.testing.assert_allclose(whole[SAMPLE], recorded()[name]["features"], atol=1e-3)


@pytest.mark.parametrize("extra", [1, 39, 40, 159, 160, 161])
def test_a_few_samples_past_a_window_give_their_frames(extra):
    with open_recording(wav(chirps(30 + extra / RATE)), 80) as recording:
        assert recording.num_frames == 3000 + extra // 160
        assert np.count_nonzero(recording.features(2990).any(axis=0)) == 10 + extra // 160


def test_a_quiet_room_is_silent_but_a_whisper_in_it_is_not():
    hum = 200 * np.sin(2 * np.pi * 50 * np.arange(20 * RATE) / RATE)
    room = (hum + np.random.default_rng(0).normal(0, 30, len(hum))).astype(np.int16)
    with open_recording(wav(room), 80) as recording:
        assert recording.features(0) is None
    room[-RATE // 4 :] += chirps(2)[-RATE // 4 :] // 100
    with open_recording(wav(room), 80) as recording:
        assert recording.features(0) is not None


@pytest.mark.parametrize(("pause", "skipped"), [(0, 0), (2, 0), (10, 950)])
def test_only_a_long_pause_in_a_quiet_room_is_skipped(pause, skipped):
    room = np.random.default_rng(0).normal(0, 30, 12 * RATE).astype(np.int16)
    room[pause * RATE :][: 2 * RATE] += chirps(3)[RATE:] // 10
    with open_recording(wav(room), 80) as recording:
        assert recording.frames_to_skip(0) == pytest.approx(skipped, abs=10)


def test_a_long_recording_takes_no_more_memory_than_a_window_or_two():
    data = wav(np.tile(chirps(1), 300))
    with open_recording(wav(chirps(1)), 80):  # Its imports are not to count.
        tracemalloc.start()
    try:
        with open_recording(data, 80) as recording:
            tracemalloc.reset_peak()  # Sending the file copied it.
            assert all(recording.features(at) is not None for at in range(0, 30_000, 3000))
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * 3000 * 80 * 4
