"""Times seeing and hearing, in Despina and its peers, on the same files.

    python -m scripts.benchmark.media MODELS --llama-server PATH --whisper-server PATH \\
        --faster-whisper-python PATH

All decode greedily, and take turns. A peer runs a first round in each of its settings, and keeps
the fastest. Speech needs espeak-ng and ffmpeg. The peers' own converters fill the folder MODELS:

    qwen3_5-0.8B-random     random_hybrid.py
    NAME-Q8_0.gguf          convert_hf_to_gguf.py --outtype q8_0, for SmolVLM2 and for that folder,
                            which also needs --no-mtp
    mmproj-NAME-Q8_0.gguf   the same, with --mmproj
    whisper-base-Q8_0.bin   whisper.cpp's convert-h5-to-ggml.py, and then whisper-quantize
    whisper-base-ct2        ct2-transformers-converter --quantization int8 --copy_files
                            tokenizer.json preprocessor_config.json
"""

import argparse
import base64
import io
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from openai import OpenAI
from PIL import Image, ImageDraw

from despina.machine import available_cpus
from scripts.benchmark.builds import RANDOM_HYBRID, Build
from scripts.benchmark.contenders import ggml_server, post, running
from scripts.benchmark.service import PROSE
from tests.support.server import Server

SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "openai/whisper-base"
PHOTO_SIZE, SIGN = (1024, 768), "BAKERY"
#: Such a recording takes about 24 seconds.
WORDS_IN_WINDOW = 70
MAX_WORD_ERROR_RATE = 0.25

#: Takes one round's input, and gives the reply.
Run = Callable[[Any], Any]
#: By contender and setting.
Starters = dict[str, dict[str, AbstractContextManager[Run]]]


def race(starters: Starters, inputs: list, check: Callable[[Any], str]) -> Iterator[list[str]]:
    """The first input warms each up. `check` refuses a bad reply, and describes a good one."""
    with ExitStack() as stack:
        field, notes = {}, {}
        for name, settings in starters.items():
            runs = {setting: stack.enter_context(each) for setting, each in settings.items()}
            first_round = {}
            for setting, run in runs.items():
                notes[name, setting] = check(run(inputs[0]))
                first_round[setting] = _seconds(run, inputs[1])
                print(f"  {name}, {setting}: {first_round[setting]:.2f} s", file=sys.stderr)
            best = min(runs, key=first_round.get)
            field[name, best] = runs[best], [first_round[best]]
        for each in inputs[2:]:
            for run, times in field.values():
                times.append(_seconds(run, each))
    medians = {key: statistics.median(times) for key, (_, times) in field.items()}
    ours = next(iter(medians.values()))
    for key, seconds in medians.items():
        yield [", ".join(key), f"{seconds:.2f}", f"{seconds / ours:.2f}", notes[key]]


def _seconds(run: Run, given: object) -> float:
    time.sleep(0.3)  # The last contender's threads may still be spinning.
    start = time.perf_counter()
    run(given)
    return time.perf_counter() - start


def photo(seed: int) -> str:
    """A sign, with a camera's grain, which also keeps it out of every cache."""
    picture = Image.new("RGB", PHOTO_SIZE, "skyblue")
    ImageDraw.Draw(picture).text(np.divide(PHOTO_SIZE, 2), SIGN, "navy", anchor="mm", font_size=160)
    pixels = np.random.default_rng(seed).normal(picture, 6).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _look(url: str, asked: tuple[str, int]) -> dict:
    picture, max_tokens = asked
    content = [
        {"type": "image_url", "image_url": {"url": picture}},
        {"type": "text", "text": "What word is written here?"},
    ]
    messages = [{"role": "user", "content": content}]
    return post(
        f"{url}/v1/chat/completions", messages=messages, max_tokens=max_tokens, temperature=0
    )


def seeing(model: str, args: argparse.Namespace) -> Iterator[list[str]]:
    build, lengths = Build(model, "Q8_0", ()), []

    @contextmanager
    def despina() -> Iterator[Run]:
        with Server(build.source(args.models), "--quantization", "int8") as server:
            yield partial(_look, server.url)

    @contextmanager
    def llama(flash_attention: str) -> Iterator[Run]:
        gguf = build.gguf(args.models).absolute()
        flags = {"--model": gguf, "--mmproj": gguf.with_name(f"mmproj-{gguf.name}")}
        flags |= {"--threads": available_cpus(), "--flash-attn": flash_attention}
        flags |= {"--parallel": 1, "--ctx-size": 2048, "--cache-ram": 0}
        with ggml_server(args.llama_server, *chain(*flags.items())) as (url, _):
            yield partial(_look, url)

    def check(reply: dict) -> str:
        text = reply["choices"][0]["message"]["content"]
        lengths.append(length := reply["usage"]["prompt_tokens"])
        if build.is_trained and SIGN not in text.upper():
            raise SystemExit(f"For a sign that says {SIGN}, a contender wrote {text!r}.")
        if abs(length - lengths[0]) > length / 50:
            raise SystemExit(f"The contenders' prompts have {lengths} tokens.")
        return f"{length} tokens"

    starters = {"Despina": {"8 bits": despina()}}
    if args.llama_server:
        starters["llama.cpp"] = {f"flash attention {m}": llama(m) for m in args.flash_attention}
    inputs = [(photo(seed), 1 if seed else 24) for seed in range(1 + args.rounds)]
    return race(starters, inputs, check)


def speak(text: str, file: Path) -> Path:
    speech = subprocess.check_output(["espeak-ng", "-v", "en-us", "--stdout", text])
    command = ["ffmpeg", "-loglevel", "error", "-i", "-", "-ar", "16000", file]
    subprocess.run(command, input=speech, check=True)
    return file


def word_error_rate(said: list[str], heard: list[str]) -> float:
    right, found = (re.findall(r"[\w']+", " ".join(texts).lower()) for texts in (said, heard))
    costs = list(range(len(found) + 1))
    for count, word in enumerate(right, 1):
        above, costs = costs, [count]
        for at, other in enumerate(found):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1] / len(right)


def _over_http(urls: list[str], **fields: object) -> Run:
    """Each recording goes to the first of the servers that is free."""
    free = SimpleQueue()
    for url in urls:
        free.put(OpenAI(base_url=f"{url}/v1", api_key="unused").audio.transcriptions)

    def hear(file: Path) -> str:
        client = free.get()
        reply = client.create(file=file, model=WHISPER, language="en", extra_body=fields)
        free.put(client)
        return reply.text

    def run(files: list[Path]) -> list[str]:
        with ThreadPoolExecutor(len(files)) as pool:
            return list(pool.map(hear, files))

    return run


def hearing(count: int, num_words: int, args: argparse.Namespace) -> Iterator[list[str]]:
    words, cpus = PROSE.read_text().split(), available_cpus()
    said = [" ".join(words[at * num_words :][:num_words]) for at in range(count)]

    @contextmanager
    def despina() -> Iterator[Run]:
        with Server(WHISPER, "--quantization", "int8") as server:
            yield _over_http([server.url] * count, cache_prompt=False)

    @contextmanager
    def whisper_cpp(copies: int) -> Iterator[Run]:
        flags = ["--model", args.models / "whisper-base-Q8_0.bin", "--threads", cpus // copies]
        flags += ["--inference-path", "/v1/audio/transcriptions", "--max-context", 0]
        flags += ["--no-timestamps"] * (num_words <= WORDS_IN_WINDOW)
        with ExitStack() as stack:
            starters = (ggml_server(args.whisper_server, *flags) for _ in range(copies))
            yield _over_http([stack.enter_context(each)[0] for each in starters])

    @contextmanager
    def faster_whisper(workers: int, is_batched: bool = False) -> Iterator[Run]:
        """It is timed with no server."""

        def run(files: list[Path]) -> list[str]:
            print(json.dumps([*map(str, files)]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        script = Path(__file__).with_name("faster_whisper_worker.py")
        words = script, args.models / "whisper-base-ct2", cpus // workers, workers, int(is_batched)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with running([args.faster_whisper_python, "-P", *map(str, words)], **pipes) as worker:
            yield run

    def check(heard: list[str]) -> str:
        if (rate := word_error_rate(said, heard)) > MAX_WORD_ERROR_RATE:
            raise SystemExit(f"A contender got {rate:.0%} of the words wrong: {heard}")
        return f"{rate:.1%} of words wrong"

    starters, at_once = {"Despina": {"8 bits": despina()}}, min(count, cpus)
    if args.faster_whisper_python:
        starters["faster-whisper"] = {f"{at_once} at a time": faster_whisper(at_once)}
        if count * num_words > WORDS_IN_WINDOW:
            starters["faster-whisper"]["batched"] = faster_whisper(1, is_batched=True)
    if args.whisper_server:
        starters["whisper.cpp"] = {f"{at_once} at a time": whisper_cpp(at_once)}
    with TemporaryDirectory() as folder:
        files = [speak(text, Path(folder, f"{at}.wav")) for at, text in enumerate(said)]
        yield from race(starters, [files] * (1 + args.rounds), check)


WORKLOADS = {
    "SmolVLM2's first token": partial(seeing, SMOLVLM),
    "Qwen3.5's first token": partial(seeing, RANDOM_HYBRID),
    "one recording": partial(hearing, 1, WORDS_IN_WINDOW),
    "eight recordings": partial(hearing, 8, WORDS_IN_WINDOW),
    "a long recording": partial(hearing, 1, 5 * WORDS_IN_WINDOW),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    for peer in ("--llama-server", "--whisper-server", "--faster-whisper-python"):
        parser.add_argument(peer, type=Path)
    parser.add_argument("--flash-attention", nargs="+", choices=("on", "off"), default=["on"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| work | contender | seconds | Despina's lead | check |\n" + "| --- " * 5 + "|")
    for name in args.workloads:
        for row in WORKLOADS[name](args):
            print("|", " | ".join([name, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
