import socket
from contextlib import closing

import numpy as np
import pytest

from despina.errors import RequestError
from despina.media import audio
from tests.support.sounds import encoded, wav

RATE = 16_000


def tone(rate, seconds=1):
    return (10_000 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.int16)


def read(data, block_size=RATE):
    return np.concatenate(list(audio.read_samples(data, RATE, block_size)))


@pytest.mark.parametrize(
    ("rate", "container", "codec", "layout", "options"),
    [
        (44_100, "mp3", "mp3", "stereo", {}),
        (44_100, "wav", "pcm_s24le", "stereo", {}),
        (8_000, "wav", "pcm_mulaw", "mono", {}),
        (48_000, "webm", "libopus", "mono", {"live": "1"}),  # As a browser writes: no duration.
        (44_100, "mp4", "aac", "stereo", {}),
        (44_100, "mp4", "aac", "mono", {"movflags": "frag_keyframe+empty_moov"}),  # As Safari does.
        (48_000, "ogg", "libopus", "stereo", {}),
        (96_000, "flac", "flac", "stereo", {}),
    ],
)
def test_a_tone_keeps_its_length_pitch_and_loudness(rate, container, codec, layout, options):
    samples = read(encoded(tone(rate), rate, container, codec, layout, **options))
    assert len(samples) == pytest.approx(RATE, rel=0.06)
    middle = samples[RATE // 4 :][: RATE // 2]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert middle.std() == pytest.approx(10_000 / 2**15 / 2**0.5, rel=0.08)


def test_samples_at_the_right_rate_are_untouched_and_come_in_whole_blocks():
    blocks = list(audio.read_samples(wav(tone(RATE)), RATE, 700))
    assert {len(block) for block in blocks[:-1]} == {700}
    assert np.array_equal(np.concatenate(blocks) * 2**15, tone(RATE))


def test_joined_mp3s_of_different_kinds_are_read_to_the_end():
    first = encoded(tone(44_100), 44_100, "mp3", "mp3", "stereo", write_xing="0")
    second = encoded(tone(22_050), 22_050, "mp3", "mp3", write_xing="0")
    assert len(read(first + second)) == pytest.approx(2 * RATE, rel=0.1)


def scrambled(data):
    noise = np.random.default_rng(0).bytes(len(data) // 2)
    return data[: len(data) // 4] + noise + data[len(data) // 4 + len(noise) :]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "none of these formats: MP3"),
        (lambda: b"Not a sound. " * 99, "none of these formats"),
        (lambda: encoded(tone(RATE), RATE, "au", "pcm_s16be"), "none of these formats"),
        (lambda: encoded(tone(RATE), RATE, "mp4", "aac")[:3000], "damaged"),
        (lambda: scrambled(encoded(tone(RATE, 9), RATE, "mp4", "aac")), "damaged"),
        (lambda: wav(tone(RATE)[:0]), "no samples"),
        (lambda: wav(tone(RATE), rate=1), "sample rate of 1 Hz"),
    ],
)
def test_a_bad_file_is_refused(make, problem):
    with pytest.raises(RequestError, match=problem):
        read(make())


def test_the_length_is_limited(monkeypatch):
    monkeypatch.setattr(audio, "MAX_HOURS", 1.5 / 3600)
    assert len(read(wav(tone(RATE)))) == RATE
    with pytest.raises(RequestError, match="longer than"):
        read(wav(tone(RATE, 2)))


def test_a_playlist_reaches_no_file_or_socket(tmp_path):
    (secret := tmp_path / "secret.wav").write_bytes(wav(tone(RATE)))
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        listener.setblocking(False)
        for place in (secret, f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{place}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{place}'\n"):
                with pytest.raises(RequestError, match="none of these formats"):
                    read(playlist.encode())
        with pytest.raises(BlockingIOError):
            listener.accept()
