"""`despina run-batch`, as a user runs it."""

import asyncio
import json
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import psutil
import pytest

from despina.cli.main import main
from despina.clients.batch import command
from tests.support.ports import free_ports
from tests.support.server import DESPINA, is_alive, run_despina, wait_for


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Story {custom_id}", "max_tokens": 4, "temperature": 0}
    request = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.flags = ["-i", str(self.input), "-o", str(self.output)]

    def write(self, lines):
        self.input.write_text("".join(f"{each}\n" for each in lines), encoding="utf-8")

    def run(self, url, *flags):
        return main(["run-batch", "--url", url, *self.flags, *map(str, flags)])

    @property
    def answers(self):
        return [json.loads(each) for each in self.output.read_text().splitlines()]

    @property
    def ids(self):
        return [answer["custom_id"] for answer in self.answers]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr("despina.cli.actions._unwind_on_signals", lambda: None)
    return Batch(tmp_path)


@contextmanager
def stand_in(respond, health=200, model=None, is_sleeping=False, others=()):
    """A server with faults that ours does not have on demand. `respond` gives a body's status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            bodies = {
                "/v1/models": {"data": [{"id": name} for name in (model, *others) if name]},
                "/is_sleeping": {"is_sleeping": is_sleeping},
            }
            self.reply(health if self.path == "/health" else 200, bodies.get(self.path, {}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(respond(body), {"model": model} | body if model else body)

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() if status == 200 else b"<h1>Sorry</h1>")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_each_line_gets_its_routes_answer_and_a_bad_one_fails_alone(batch, scripted_server, capsys):
    hello = [{"role": "user", "content": "/hello"}]
    batch.write(
        [
            '{"custom_id": "cut", "url": "/v1/comp',
            line("chat", "/v1/chat/completions", messages=hello),
            "",
            line("hot", prompt="Hi", temperature=-1),
            line("admin", "/v1/admin/models/scripted/unload"),
            line("stream", prompt="Hi", stream=True),
            line("stranger", prompt="Hi", model="gpt-4o"),
            "[1]",
            line("nan", prompt="Hi", temperature=float("nan")),
            line("response", "/v1/responses", input="/hello"),
        ]
    )
    assert batch.run(scripted_server.url + "/v1") == 1
    assert [(each["custom_id"], each["response"]["status_code"]) for each in batch.answers] == [
        *((None, 400), ("chat", 200), ("hot", 400), ("admin", 400), ("stream", 400)),
        *(("stranger", 404), (None, 400), ("nan", 400), ("response", 200)),
    ]
    _, chat, hot, admin, *_ = batch.answers
    assert chat["error"] is None and chat["response"]["request_id"]
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == "Hello there."
    assert hot["error"]["param"] == "temperature"
    assert admin["error"]["message"].startswith("Line 5: Invalid 'url'")
    assert "9 answers. 7 are errors. The first: 'Invalid JSON in line 1" in capsys.readouterr().err


def test_embeddings_outwait_a_queue_of_three(batch, minilm_server):
    batch.write(line(n, "/v1/embeddings", input=f"Text {n}") for n in range(12))
    assert batch.run(minilm_server.url) == 0
    _, alone = minilm_server.post("/v1/embeddings", input="Text 11")
    assert [answer["error"] for answer in batch.answers] == [None] * 12
    assert batch.answers[11]["response"]["body"] == alone


def test_its_own_server_is_killed_with_it_and_the_next_run_resumes(batch, tiny_model, tiny_server):
    batch.write(line(n) for n in range(300))
    arguments = ["run-batch", "--model", str(tiny_model), "--threads", "1", *batch.flags]
    with subprocess.Popen([DESPINA, *arguments, "--max-concurrency", "1"]) as first:
        try:
            wait_for(lambda: first.poll() or (batch.output.exists() and batch.output.read_text()))
            children = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    wait_for(lambda: not any(map(is_alive, children)))
    before = batch.output.read_text()
    assert 0 < before.count("\n") < 300

    second = run_despina(*arguments)
    assert (second.returncode, second.stdout) == (0, ""), second.stderr
    assert "300/300" in second.stderr
    assert batch.output.read_text().startswith(before)
    assert batch.ids == [str(n) for n in range(300)]
    _, served = tiny_server.post("/v1/completions", **json.loads(line(299))["body"])
    assert batch.answers[-1]["response"]["body"]["choices"] == served["choices"]

    assert main(arguments) == 0
    twin = shutil.copytree(tiny_model, batch.input.parent / tiny_model.name)
    assert main([*arguments, "--quantization", "none"]) == 1
    assert main(["run-batch", "--model", str(twin), *batch.flags]) == 1


def test_an_output_cut_at_any_byte_is_completed_and_no_line_is_sent_twice(batch):
    batch.write([line(0), "nonsense", line(2), line(2)])
    sent = []
    with stand_in(lambda body: sent.append(body) or 200) as url:
        assert batch.run(url) == 1
        whole = batch.output.read_bytes()
        end = whole.index(b"\n")
        for length in (0, 1, 20, end, end + 1, end + 9, len(whole) - 1, len(whole)):
            batch.output.write_bytes(whole[:length])
            sent.clear()
            assert batch.run(url) == 1
            assert batch.output.read_bytes() == whole
            assert len(sent) == [3, 2, 2, 1, 0][whole[:length].count(b"\n")]


def test_an_output_that_is_not_this_inputs_is_left_as_it_is(batch, capsys):
    batch.write([line(0), line(1)])
    with stand_in(lambda _: 200) as url:
        assert batch.run(url) == 0
        answers = batch.output.read_text()
        for lines, output in (
            ([line(0), line(1, prompt="Edited")], answers),
            ([line(0)], answers),
            ([line(0)], "My notes"),
            ([line(0)], "\0\0\0\x18ftyp"),
            ([line(0), line(1)], "".join(reversed(answers.splitlines(keepends=True)))),
        ):
            batch.write(lines)
            batch.output.write_text(output)
            assert batch.run(url) == 1
            assert batch.output.read_text() == output
            assert "is not the answer to that request" in capsys.readouterr().err


def test_two_runs_cannot_share_an_output(batch, capsys):
    batch.write([line(0)])
    inner = []
    with stand_in(lambda _: inner.append(batch.run(url)) or 200) as url:
        assert batch.run(url) == 0
    assert (inner, batch.ids) == ([1], ["0"])
    assert "Another batch is writing" in capsys.readouterr().err


@pytest.mark.parametrize(("room", "num_overtaking"), [(2**20, 39), (20_000, 9)])
def test_lines_overtake_a_slow_one_as_far_as_memory_allows(
    batch, monkeypatch, room, num_overtaking
):
    monkeypatch.setattr(command, "MAX_HELD_BYTES", room)
    batch.write(line(n, n=n) for n in range(40))
    seen, overtaking = [], []

    def respond(body):
        if body["n"] == 0:
            wait_for(lambda: len(seen) >= num_overtaking)
            threading.Event().wait(0.1)
            overtaking.extend(seen)
        seen.append(body)
        return 200

    with stand_in(respond) as url:
        assert batch.run(url, "--max-concurrency", 2) == 0
    assert len(overtaking) == num_overtaking
    assert batch.ids == [str(n) for n in range(40)]


def test_a_busy_or_restarting_server_loses_no_line(batch):
    batch.write(line(n, n=n) for n in range(5))
    tries = Counter()

    def respond(body):
        tries[body["n"]] += 1
        return [429, 503, 502, 200][tries[body["n"]] - 1]

    with stand_in(respond) as url:
        assert batch.run(url, "--model", "chosen") == 0
    bodies = [answer["response"]["body"] for answer in batch.answers]
    assert bodies == [{"n": n, "model": "chosen"} for n in range(5)]


def test_a_line_that_is_turned_away_for_long_is_named_and_still_tried(batch, caplog):
    batch.write([line("crowd")])
    statuses = [200, 429]
    with stand_in(lambda _: statuses.pop()) as url:
        assert batch.run(url, "--retry-timeout", 0) == 0
    assert "Request 'crowd' is still being turned away: It answered 429" in caplog.text
    assert batch.answers[0]["error"] is None


@pytest.mark.parametrize(
    ("state", "ids"),
    [({"health": 503}, ["0"]), ({"is_sleeping": True}, ["0"]), ({}, ["0", "1", "2"])],
)
def test_a_line_is_blamed_only_if_the_server_is_well_and_awake(batch, state, ids):
    batch.write(line(n, n=n) for n in range(3))
    with stand_in(lambda body: 503 if body["n"] == 1 else 200, **state) as url:
        assert batch.run(url, "--retry-timeout", 0, "--max-concurrency", 1) == 1
    assert batch.ids == ids


def test_a_rerun_asks_again_for_what_may_go_better_even_if_it_is_stopped(batch):
    batch.write(line(n, n=n) for n in range(7))
    statuses, sent = {1: 500, 2: 400, 3: 404, 5: 503}, set()

    def run(health=200):
        sent.clear()
        with stand_in(
            lambda body: sent.add(body["n"]) or statuses.get(body["n"], 200), health
        ) as url:
            assert batch.run(url, "--retry-timeout", 0, "--max-concurrency", 1) == 1
        assert sorted(batch.output.parent.iterdir()) == [batch.input, batch.output]
        return [answer["response"]["status_code"] for answer in batch.answers]

    assert run() == [200, 500, 400, 404, 200, 503, 200]
    batch.output.chmod(0o600)
    statuses = {3: 503}
    assert (run(health=503), sent) == ([200, 200, 400, 404, 200, 503, 200], {1, 3})
    statuses = {}
    batch.write(line(n, n=n) for n in range(8))
    assert (run(), sent) == ([200, 200, 400, *[200] * 5], {3, 5, 7})
    assert batch.ids == [str(n) for n in range(8)]
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_answers_that_a_killed_rerun_got_are_not_asked_for_again(batch):
    batch.write(line(n, n=n) for n in range(4))
    sent = []
    with stand_in(lambda body: sent.append(body["n"]) or 200) as url:
        assert batch.run(url) == 0
        whole = batch.output.read_bytes()
        answers = whole.splitlines(keepends=True)
        batch.output.write_bytes(answers[0] + answers[3])
        batch.output.with_suffix(".jsonl.retries").write_bytes(answers[1] + answers[2][:30])
        sent.clear()
        assert batch.run(url) == 0
    assert (batch.output.read_bytes(), sent) == (whole, [2])


def test_answers_in_a_zeroed_span_are_asked_for_again(batch):
    batch.write(line(n, n=n) for n in range(6))
    sent = []
    with stand_in(lambda body: sent.append(body["n"]) or 200) as url:
        assert batch.run(url) == 0
        whole = batch.output.read_bytes()
        size = len(whole) // 6
        for start, end, lost in (
            (size + 60, size + 70, [1]),
            (size + 60, 3 * size + 5, [1, 2, 3]),
            (0, 10, [0]),
            (4 * size, 6 * size, [4, 5]),
        ):
            batch.output.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
            sent.clear()
            assert batch.run(url) == 0
            assert (batch.output.read_bytes(), sorted(sent)) == (whole, lost)


#: As the release 0a7f6d1 wrote it.
RELEASED_OUTPUT = (
    '{"id":"batch_req_1_217f49c09e978ad7","custom_id":"0","response":{"status_code":200,'
    '"request_id":"","body":{"model":"first","n":0}},"error":null}\n'
    '{"id":"batch_req_2_6aa8e14328ab0cca","custom_id":"1","response":{"status_code":503,'
    '"request_id":"","body":{"error":{"message":"The model is asleep.","param":null,'
    '"code":"unavailable"}}},"error":{"message":"The model is asleep.","param":null,'
    '"code":"unavailable"}}\n'
)


def test_a_released_output_is_resumed_by_its_model_and_no_other(batch, capsys):
    batch.write(line(n, n=n) for n in range(3))
    batch.output.write_text(RELEASED_OUTPUT)
    with stand_in(lambda _: 200, model="second") as url:
        assert batch.run(url) == 1
    assert "the answers of another model, 'first'" in capsys.readouterr().err
    assert batch.output.read_text() == RELEASED_OUTPUT

    with stand_in(lambda _: 200, model="first") as url:
        assert batch.run(url) == 0
    bodies = [answer["response"]["body"] for answer in batch.answers]
    assert bodies == [{"model": "first", "n": n} for n in range(3)]


def test_another_model_of_the_same_server_does_not_keep_the_answers(batch, capsys):
    batch.write([line(0)])
    with stand_in(lambda _: 200) as url:
        assert [batch.run(url, "--model", name) for name in ("a", "b", "a")] == [0, 1, 0]
    assert "the answers of another model" in capsys.readouterr().err


@pytest.mark.parametrize("runs", [([], ["--model", "b"]), (["--model", "b"], [])])
def test_the_servers_default_model_counts_as_a_choice(batch, runs):
    batch.write([line(0)])
    with stand_in(lambda _: 200, model="a", others=["b"]) as url:
        assert [batch.run(url, *flags) for flags in (*runs, runs[0])] == [0, 1, 0]


def test_a_line_that_names_its_model_keeps_its_answer_under_another_default(batch):
    batch.write([line(0, model="a")])
    with stand_in(lambda _: 200, model="a", others=["b"]) as url:
        assert [batch.run(url), batch.run(url, "--model", "b")] == [0, 0]


@pytest.mark.parametrize(
    ("start", "newline"), [("\ufeff", "\r\n"), ("", "\r"), ("\n", " \n\n")], ids=repr
)
def test_a_file_as_editors_save_it(batch, start, newline):
    lines = [line(0, prompt="é\u2028🙂"), line(1)]
    batch.input.write_bytes((start + newline.join(lines)).encode())
    with stand_in(lambda _: 200) as url:
        assert batch.run(url) == 0
    bodies = [answer["response"]["body"] for answer in batch.answers]
    assert bodies == [json.loads(each)["body"] for each in lines]


def test_a_line_that_is_too_long_or_not_utf8_fails_alone(batch, monkeypatch):
    for module in ("despina.clients.batch.lines", "despina.protocol.json_input"):
        monkeypatch.setattr(f"{module}.MAX_REQUEST_BYTES", 200)
    lines = [line(0, prompt="x" * 900), line(1, prompt="é"), line(2)]
    batch.input.write_bytes("\n".join(lines).encode("latin-1"))
    with stand_in(lambda _: 200) as url:
        assert batch.run(url) == 1
    long, latin, good = (answer["error"] for answer in batch.answers)
    assert "200 bytes in line 1" in long["message"] and "not UTF-8" in latin["message"]
    assert good is None


@pytest.mark.parametrize(
    ("data", "flags", "status", "words"),
    [
        (line(0).encode("utf-16"), [], 1, "byte 0 is not UTF-8"),
        (f"[{line(0)}]".encode(), [], 1, "Line 1 must be one object"),
        (b"", [], 1, "It is empty"),
        (line(0).encode(), [], 1, "Check --url"),
        (line(0).encode(), ["--threads", 1], 2, "--threads cannot change the server at --url"),
    ],
)
def test_a_run_that_cannot_work_stops_at_once(batch, capsys, data, flags, status, words):
    batch.input.write_bytes(data)
    assert batch.run(f"http://127.0.0.1:{free_ports(1)[0]}", *flags) == status
    assert words in capsys.readouterr().err


async def test_500_prompts_sent_at_once_all_wait_their_turn(tiny_server):
    chats = [[{"role": "user", "content": str(n)}] for n in range(500)]
    async with openai.AsyncOpenAI(
        base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0, timeout=180
    ) as client:
        calls = (
            client.chat.completions.create(
                model="tiny", messages=chat, max_tokens=16, temperature=0
            )
            for chat in chats
        )
        replies = await asyncio.gather(*calls)
    assert [reply.usage.completion_tokens for reply in replies] == [16] * 500
