"""Audio files, written in memory."""

import base64
import wave
from io import BytesIO

import av
import numpy as np


def wav(samples, rate=16_000):
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def audio_part(data):
    encoded = base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}


def encoded(samples, rate, container, codec, layout="mono", **options):
    """`samples` are 16-bit, and every channel gets the same."""
    with av.open(file := BytesIO(), "w", container, options=options) as writer:
        stream = writer.add_stream(codec, rate, layout=layout)
        interleaved = np.repeat(samples, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(interleaved, "s16", layout)
        frame.sample_rate, frame.pts = rate, 0
        writer.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()
