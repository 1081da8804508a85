import base64
import json
import re

import httpx2
import openai
import pytest

from despina.protocol.limits import MAX_AUDIO_BYTES
from despina.protocol.speech import Segment
from despina_gateway.api.audio import subrip, web_vtt
from tests.support.direct import Direct, Refused
from tests.support.server import PATIENCE, Server
from tests.support.sounds import encoded, wav
from tests.support.speech import CASES, chirps, recorded, tiny_whisper_checkpoint

LONG = wav(CASES["long"].samples)
SHORT = wav(CASES["plain"].samples)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny_whisper_checkpoint(tmp_path_factory.mktemp("models") / "hearing")
    exact = ("--quantization", "none", "--kv-cache-dtype", "float32")
    with Server(model, "--threads", 1, *exact, all_ports=True) as server:
        yield server


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.audio


def post(server, file=SHORT, **fields):
    url = f"{server.url}/v1/audio/transcriptions"
    return httpx2.post(url, files={"file": file}, data=fields, timeout=PATIENCE, trust_env=False)


def test_every_format_has_the_same_transcript(audio):
    def create(**fields):
        return audio.transcriptions.create(model="hearing", file=LONG, **fields)

    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    names = {"en": "english", "de": "german", "fr": "french"}
    assert verbose.language == names[recorded()["long"]["language"]]
    assert verbose.duration == pytest.approx(71.037)
    assert [each.id for each in verbose.segments] == list(
        range(len(recorded()["long"]["segments"]))
    )
    assert verbose.text == "".join(each.text for each in verbose.segments).lstrip()

    assert create().to_dict() == {
        "text": verbose.text,
        "usage": {"type": "duration", "seconds": 72},
    }
    assert create(response_format="text") == verbose.text + "\n"
    for name, mark in (("srt", ","), ("vtt", r"\.")):
        ends = re.findall(rf"--> 00:(\d\d):(\d\d){mark}(\d+)\n", create(response_format=name))
        seconds = [60 * int(m) + int(s) + int(ms) / 1000 for m, s, ms in ends]
        assert seconds == pytest.approx([each.end for each in verbose.segments])

    *deltas, done = create(stream=True)
    assert len(deltas) == len(verbose.segments) and done.type == "transcript.text.done"
    assert "".join(each.delta for each in deltas) == done.text == verbose.text


def test_the_fields_reach_the_model(audio):
    def text(**fields):
        return audio.transcriptions.create(model="hearing", file=SHORT, **fields).text

    translated = audio.translations.create(model="hearing", file=SHORT).text
    changed = [text(prompt="the word"), text(temperature=1), translated]
    assert len({text(), *changed}) == 4
    assert text(language="de") == text(language="de-AT") == text(language="German")
    assert text(language="de") != text(language="fr")
    assert text(language="") == text(temperature=0) == text()


def test_a_browser_s_recording_is_heard(server):
    webm = encoded(chirps(2, rate=48_000), 48_000, "webm", "libopus", "stereo", live="1")
    reply = post(server, webm, response_format="verbose_json").json()
    assert reply["text"] and reply["duration"] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"file": b"Not a sound."}, "none of these formats"),
        ({"file": b"Not a sound.", "stream": "true"}, "none of these formats"),
        ({"language": "klingon"}, "does not know the language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "A stream is only text"),
        ({"timestamp_granularities[]": "word"}, "'segment'"),
        ({"include[]": "logprobs"}, "'include' is not supported"),
        ({"temperature": "warm"}, "temperature"),
        ({"langauge": "de"}, "language"),
        ({"top_p": "0.5"}, "top_p means nothing"),
    ],
)
def test_a_bad_request_gets_a_400(server, fields, problem):
    reply = post(server, **fields)
    assert reply.status_code == 400 and problem in reply.json()["error"]["message"]


def test_a_body_that_is_no_whole_form_is_refused(server):
    def send(body, **headers):
        headers = {"Content-Type": "multipart/form-data; boundary=b"} | headers
        return server.request("POST", "/v1/audio/translations", body, headers=headers)

    assert "-F file=@" in server.post("/v1/audio/transcriptions", file="a")[1]["error"]["message"]
    status, reply = send("--b")
    assert status == 400 and "malformed" in reply["error"]["message"]
    status, reply = send("", **{"Content-Length": str(2 * MAX_AUDIO_BYTES)})
    assert status == 413 and "64 MiB" in reply["error"]["message"]


def test_it_is_listed_as_what_it_is_and_does_not_chat(server):
    assert server.get("/v1/models")[1]["data"][0]["task"] == "transcribe"
    assert server.get("/api/tags")[1]["models"][0]["capabilities"] == []
    assert "/v1/audio/transcriptions --form-string model=hearing -F file=@" in server.log
    status, reply = server.post("/v1/completions", prompt="a")
    assert status == 400 and "call /v1/audio/transcriptions" in reply["error"]["message"]


def test_a_text_model_does_not_transcribe(scripted_server):
    assert "needs a speech model" in post(scripted_server).json()["error"]["message"]
    with pytest.raises(Refused, match="takes no audio"):
        Direct(scripted_server, "scripted").call(audio=SHORT)


def test_triton_s_callers_get_the_same(server):
    expected = post(server, LONG, response_format="verbose_json", language="fr", prompt="a").json()
    direct = Direct(server, "hearing")
    with direct.open({"language": "fr"}, audio=LONG, text_input="a", stream=True) as responses:
        responses = list(responses)
    segments = [each for response in responses for each in json.loads(response["segments"][0])]
    assert segments == expected["segments"] and responses[-1]["language"] == ["fr"]

    body = {"audio": base64.b64encode(SHORT).decode()}
    path, port = "/v2/models/hearing/generate", server.triton_http_port
    assert server.request("POST", path, body, port)[1]["text_output"] == post(server).json()["text"]


def test_text_cannot_break_out_of_a_subtitle():
    scores = dict.fromkeys(("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0)
    text = " a\n\n<b> & c --> d"
    segments = [Segment(id=0, seek=0, start=59.9996, end=3725.5, text=text, tokens=[], **scores)]
    assert subrip(segments) == "1\n00:01:00,000 --> 01:02:05,500\na <b> & c -> d\n\n"
    assert web_vtt(segments) == (
        "WEBVTT\n\n00:01:00.000 --> 01:02:05.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
