"""Whisper's log-mel spectrogram of a file. It is made as the file is decoded, a block at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from despina.formats.speech import FRAMES_PER_SECOND, SAMPLE_RATE, WINDOW_FRAMES
from despina.media.audio import read_samples
from despina.protocol.step import Floats

_HOP = SAMPLE_RATE // FRAMES_PER_SECOND
_FFT_SIZE = 400
_WINDOW_SAMPLES = WINDOW_FRAMES * _HOP
_LEAST_POWER = 1e-10
_FRAMES_IN_CACHE = 32

#: Slaney's scale is linear up to 15 mels, which are 1,000 Hz, and logarithmic above.
_KNEE_MELS, _KNEE_HZ, _LOG_STEP = 15, 1000, np.log(6.4) / 27


def read_spectrogram(data: bytes, num_bins: int) -> Iterator[tuple[Floats, int]]:
    """Blocks of log10 of the power, [frames, bins], each with how many samples were read for it.

    A recording that is shorter than a window is filled up with silence.
    """
    filters, held = _mel_filters(num_bins), np.empty(0, np.float32)
    for block in read_samples(data, SAMPLE_RATE, _WINDOW_SAMPLES):
        if len(held):
            held = np.concatenate([held, block])
        else:
            filled = np.pad(block, (0, _WINDOW_SAMPLES - len(block)))
            held = np.pad(filled, (_FFT_SIZE // 2, 0), "reflect")
        frames = _log_mel(held, filters)
        held = held[len(frames) * _HOP :]
        yield frames, len(block)
    yield _log_mel(np.pad(held, (0, _FFT_SIZE // 2), "reflect"), filters)[:-1], 0


def _log_mel(samples: Floats, filters: Floats) -> Floats:
    if len(samples) < _FFT_SIZE:
        return np.empty((0, filters.shape[1]), np.float32)
    frames, taper = sliding_window_view(samples, _FFT_SIZE)[::_HOP], np.hanning(_FFT_SIZE + 1)[:-1]
    powers = []
    for first in range(0, len(frames), _FRAMES_IN_CACHE):
        spectrum = np.fft.rfft(frames[first : first + _FRAMES_IN_CACHE] * taper)
        powers.append((spectrum.real**2 + spectrum.imag**2).astype(np.float32) @ filters)
    levels: Floats = np.log10(np.maximum(np.concatenate(powers), np.float32(_LEAST_POWER)))
    return levels


def _mel_filters(num_bins: int) -> Floats:
    """[frequencies, bins]: triangles of equal area, which end at their neighbours' peaks."""
    highest = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP
    mels = np.linspace(0, highest, num_bins + 2)
    above_knee = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    peaks = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        for corners in sliding_window_view(peaks, 3)
    ]
    return np.stack(triangles, axis=1).astype(np.float32)
