import os
import pty
import select
import signal
import subprocess
from contextlib import contextmanager

import openai

from tests.support.pdfs import text_pdf
from tests.support.pictures import as_file, as_video, noise
from tests.support.ports import free_ports
from tests.support.server import DESPINA, run_despina
from tests.support.sounds import wav
from tests.support.speech import chirps


@contextmanager
def terminal(server):
    """Yields the process, and a function that types a line and reads up to an expected text."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        # Tests that run as a background job would hand down an ignored SIGINT.
        ["env", "--default-signal=INT", DESPINA, "chat", "--url", server.url],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)

    def exchange(typed, expected):
        os.write(ours, typed.encode())
        shown = b""
        while expected.encode() not in shown:
            assert select.select([ours], [], [], 30)[0], f"{expected!r} is not in {shown[-200:]}"
            shown += os.read(ours, 4096)
        return shown.decode(errors="replace")

    try:
        yield process, exchange
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_session_remembers_survives_errors_and_can_be_interrupted(scripted_server):
    with terminal(scripted_server) as (process, exchange):
        assert "Chatting with scripted" in exchange("", "> ")
        assert "Hello there." in exchange("/hello\n", "tokens/s")
        # Only the history holds the cue.
        assert "Hello there." in exchange("Again\n", "first token")
        exchange("/clear\n", "cleared")
        assert "Hello there." not in exchange("Again\n", "first token")
        for _ in range(4):
            exchange("x" * 900 + "\n", "first token")
        exchange("x" * 900 + "\n", "maximum context length")

        # More than a terminal buffers, so the reply cannot end before the signal comes.
        exchange("/clear\n", "cleared")
        exchange("/flood\n", "surf")
        process.send_signal(signal.SIGINT)
        exchange("", "Stopped.")
        exchange("/exit\n", "/exit")
        assert process.wait() == 0


def test_piped_replies_are_alone_on_standard_output_and_cannot_drive_a_terminal(scripted_server):
    result = run_despina("chat", "--url", scripted_server.url, input="/ponder\n/escapes\n")
    assert result.stdout.splitlines() == ["It is four.", r"\x1b[2Jwiped\x07\x9b1m\u202eup"]
    assert "Let me see." in result.stderr


def test_options_reach_the_server(scripted_server):
    flags = ("--system-prompt", "/forever", "--max-tokens", 2, "--quick", "Go")
    result = run_despina("chat", "--url", f"{scripted_server.url}/v1/", *flags)
    assert (result.returncode, result.stdout) == (0, "tick tock\n")
    assert "cut at the length limit" in result.stderr


def test_a_file_goes_with_the_next_message(scripted_server, tmp_path):
    (cue := tmp_path / "a cue.pdf").write_bytes(text_pdf(["/hello"]))
    (tmp_path / "b.wav").write_bytes(wav(chirps(1)))
    with terminal(scripted_server) as (_, exchange):
        exchange(f"/attach {tmp_path}/absent\n", "No such file")
        exchange(f"/attach {tmp_path}/b.wav\nWhat?\n", "scripted cannot hear")
        exchange(f"/attach '{cue}'\nWhat?\n", "Hello there.")


def test_every_kind_of_file_is_read_and_a_speech_model_transcribes(hearing_server, tmp_path):
    picture, sound = noise(16, 16), wav(chirps(3))
    files = {"a.PNG": as_file(picture), "b.mp4": as_video([picture]), "c.wav": sound, "d": b"Hi"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    command = ("chat", "--url", hearing_server.url, "--attach")
    paths = (tmp_path / name for name in files)
    seen = run_despina(*command, *paths, "--model", "gemma", "--max-tokens", 1, input="")
    assert (seen.returncode, "first token" in seen.stderr) == (0, True)
    heard = run_despina(*command, tmp_path / "c.wav", "--model", "whisper")
    with openai.OpenAI(base_url=f"{hearing_server.url}/v1", api_key="unused") as client:
        right = client.audio.transcriptions.create(model="whisper", file=sound).text
    assert heard.stdout.split() == right.split() != []


def test_a_missing_server_is_one_clear_message():
    result = run_despina("chat", "--url", f"http://127.0.0.1:{free_ports(1)[0]}", "--quick", "Hi")
    assert result.returncode == 1
    assert "despina serve" in result.stderr
    assert "Traceback" not in result.stderr
