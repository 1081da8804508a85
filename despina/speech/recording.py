"""A recording's spectrogram, which waits in a temporary file so that its length costs no memory."""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from despina.errors import invalid
from despina.formats.speech import FRAMES_PER_SECOND, SAMPLE_RATE, WINDOW_FRAMES
from despina.isolation import OverLimit, ProcessLimits, isolated
from despina.protocol.step import Floats

_LIMITS = ProcessLimits(cpu_seconds=180, memory_bytes=2**30)
#: Each is a process, with a copy of its file.
_READERS = threading.Semaphore(4)
#: Levels are log10 of a power. What is this far below the loudest is raised to that level.
_DYNAMIC_RANGE = 8
#: Those of tones at -74 and -39 dB of full scale.
_SILENT_LEVEL, _QUIET_LEVEL = -5, -1.5
#: In some band, a syllable stands out from a room's hiss and hum by more than this, which is 5 dB.
_STEADY_RATIO = 3.2
_SYLLABLE_FRAMES = 20
_NUM_BANDS = 8
#: A longer pause is passed over, all but its last moment.
_PAUSE_FRAMES, _LEAD_IN_FRAMES = 3 * FRAMES_PER_SECOND, FRAMES_PER_SECOND // 2


@dataclass(frozen=True)
class Recording:
    _file: IO[bytes]
    _num_bins: int
    _loudest: float
    num_samples: int

    @property
    def seconds(self) -> float:
        return self.num_samples / SAMPLE_RATE

    @property
    def num_frames(self) -> int:
        return self.num_samples * FRAMES_PER_SECOND // SAMPLE_RATE

    def features(self, first_frame: int) -> Floats | None:
        """The encoder's input for the window that begins there. None if that is silent."""
        levels = self._levels(first_frame)
        if _is_silent(levels[:, : self.num_frames - first_frame]):
            return None
        features = np.zeros((self._num_bins, WINDOW_FRAMES), np.float32)
        features[:, : levels.shape[1]] = (levels.clip(self._loudest - _DYNAMIC_RANGE) + 4) / 4
        return features

    def frames_to_skip(self, first_frame: int) -> int:
        """Whisper dates a window's first words to its start, and loses a few at its very end."""
        levels = self._levels(first_frame)[:, : self.num_frames - first_frame]
        lengths = range(levels.shape[1])
        if len(lengths) <= _PAUSE_FRAMES or not _is_silent(levels[:, :_PAUSE_FRAMES]):
            return 0
        onset = bisect_left(
            lengths, True, _PAUSE_FRAMES, key=lambda length: not _is_silent(levels[:, :length])
        )
        # Where no sound has come yet, the next window must still begin with a long pause.
        return onset - (_LEAD_IN_FRAMES if onset in lengths else _PAUSE_FRAMES)

    def _levels(self, first_frame: int) -> Floats:
        frame_bytes = self._num_bins * np.dtype(np.float32).itemsize
        self._file.seek(first_frame * frame_bytes)
        stored = np.frombuffer(self._file.read(WINDOW_FRAMES * frame_bytes), np.float32)
        return stored.reshape(-1, self._num_bins).T


def _is_silent(levels: Floats) -> bool:
    """Given silence, Whisper writes "you" or "Thanks for watching", and is sure of it."""
    loudest = levels.max()
    if loudest < _SILENT_LEVEL:
        return True
    if loudest >= _QUIET_LEVEL or levels.shape[1] < 2 * _SYLLABLE_FRAMES:
        return False
    bands = np.stack([band.sum(axis=0) for band in np.array_split(10**levels, _NUM_BANDS)])
    powers = sliding_window_view(bands, _SYLLABLE_FRAMES, axis=1).mean(axis=2)
    return bool((powers.max(axis=1) < _STEADY_RATIO * np.quantile(powers, 0.25, axis=1)).all())


@contextmanager
def open_recording(data: bytes, num_bins: int) -> Iterator[Recording]:
    """Reads the whole file first, so that a fault anywhere in it is told before any text is."""
    with TemporaryFile() as file:
        loudest, num_samples = -np.inf, 0
        try:
            with _READERS:
                for levels, count in isolated(_LIMITS, _read_spectrogram, data, num_bins):
                    file.write(levels.tobytes())
                    loudest, num_samples = levels.max(initial=loudest), num_samples + count
        except OverLimit:
            raise invalid(
                "The audio is damaged, or takes too much time or memory to decode. Convert it "
                "to MP3, or send it in parts."
            ) from None
        yield Recording(file, num_bins, loudest, num_samples)


def _read_spectrogram(data: bytes, num_bins: int) -> Iterator[tuple[Floats, int]]:
    # Only the process that decodes has any use for FFmpeg's libraries.
    from despina.speech.spectrogram import read_spectrogram

    return read_spectrogram(data, num_bins)
