"""Gives a recording in a chat its tokens, and its tower's feeds, as Gemma 4's processors do."""

import hashlib
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from despina.formats.speech import FEATURES, SAMPLE_RATE
from despina.formats.vision import AudioFormat
from despina.media.audio import read_samples
from despina.media.layout import Layout, Part, Slots, decoded_apart
from despina.protocol.step import Floats
from despina.protocol.tensors import Tensors

#: The most that the model was trained to hear at once.
_CLIP_SECONDS = 30
_HOP, _FRAME_SIZE, _FFT_SIZE = 160, 320, 512
_MEL_FLOOR = 1e-3


def lay_out_recording(form: AudioFormat, data: bytes) -> Layout:
    """Decodes the file, so a damaged one is refused here."""
    [layout] = decoded_apart(_layout, form, data)
    return layout


def _layout(form: AudioFormat, data: bytes) -> Iterator[Layout]:
    samples, parts = hashlib.sha256(b"recording"), list[Part]()
    for clip in _clips(form, data):
        samples.update(clip.data)
        if parts and form.num_mel_bins:  # Transformers would drop all but the first clip.
            parts += [form.end_token_id, form.start_token_id]
        # A spectrogram has no frame for the last samples.
        num_heard = max(1, len(clip) - _HOP) if form.num_mel_bins else len(clip)
        parts.append(Slots(form.audio_token_id, -(-num_heard // form.samples_per_token)))
    fenced = [form.start_token_id, *parts, form.end_token_id]
    yield Layout(fenced, samples.digest(), partial(_feeds, form))


def _feeds(form: AudioFormat, data: bytes, runs: Collection[int]) -> Iterator[Tensors]:
    size = form.samples_per_token
    for run, clip in enumerate(_clips(form, data)):
        if run in runs and form.num_mel_bins:
            yield {FEATURES: _log_mel(clip, form.num_mel_bins)}
        elif run in runs:
            yield {FEATURES: np.pad(clip, (0, -len(clip) % size)).reshape(-1, size)}


def _clips(form: AudioFormat, data: bytes) -> Iterator[Floats]:
    longest = _CLIP_SECONDS * SAMPLE_RATE
    return read_samples(data, SAMPLE_RATE, longest - longest % form.samples_per_token)


def _log_mel(clip: Floats, num_bins: int) -> Floats:
    """[frames, bins]: magnitudes under triangles that are evenly spaced on HTK's mel scale."""
    padded = np.pad(clip, (_FRAME_SIZE // 2, max(0, _HOP + 1 - len(clip))))[:-1]
    frames = sliding_window_view(padded, _FRAME_SIZE)[::_HOP] * np.hanning(_FRAME_SIZE + 1)[:-1]
    peaks = np.geomspace(700, 700 + SAMPLE_RATE / 2, num_bins + 2) - 700
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
    filters = [np.interp(hertz, corners, [0, 1, 0]) for corners in sliding_window_view(peaks, 3)]
    levels = np.abs(np.fft.rfft(frames, _FFT_SIZE)) @ np.transpose(filters)
    return np.asarray(np.log(levels + _MEL_FLOOR), np.float32)
