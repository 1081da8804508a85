"""aiperf: a short streamed run on chat and on completions, with every request answered in full."""

import json
import os
import subprocess
import sys
from pathlib import Path

NUM_REQUESTS = 8
OUTPUT_TOKENS = 16

for endpoint in ("chat", "completions"):
    flags = {
        "--model": os.environ["MODEL"],
        "--tokenizer": os.environ["TOKENIZER"],
        "--url": os.environ["OPENAI_BASE_URL"].removesuffix("/v1"),
        "--api-key": os.environ["OPENAI_API_KEY"],
        "--endpoint-type": endpoint,
        "--concurrency": 4,
        "--request-count": NUM_REQUESTS,
        "--isl": 64,
        "--osl": OUTPUT_TOKENS,
        "--extra-inputs": "ignore_eos:true",
        "--ui-type": "none",
        "--artifact-dir": endpoint,
    }
    command = [
        Path(sys.executable).with_name("aiperf"),
        "profile",
        "--streaming",
        "--use-server-token-count",
        "--no-gpu-telemetry",
        "--no-server-metrics",
        *(str(word) for flag in flags.items() for word in flag),
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

    report = json.loads(Path(endpoint, "profile_export_aiperf.json").read_text())
    assert report["request_count"]["avg"] == NUM_REQUESTS, report["error_summary"]
    assert report["output_sequence_length"]["avg"] == OUTPUT_TOKENS, report
    print(f"{endpoint}: {NUM_REQUESTS} requests of {OUTPUT_TOKENS} tokens")
