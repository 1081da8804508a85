"""Replies that come near the size of /dev/shm."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.direct import Direct, Refused
from tests.support.server import Server
from tests.support.tiny import tiny_checkpoint
from tests.support.tiny_tokenizer import byte_level_tokenizer

VOCAB_SIZE = 32768
SMALL_SHM = 'mount -t tmpfs -o size=32m tmpfs /dev/shm && exec "$@"'


def test_large_replies_are_sent_or_refused_and_none_hangs(tmp_path):
    model = tiny_checkpoint(tmp_path / "wide", vocab_size=VOCAB_SIZE)
    num_more = VOCAB_SIZE - len(byte_level_tokenizer()["model"]["vocab"])
    tokenizer = byte_level_tokenizer([b"w%d" % number for number in range(num_more)])
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_SHM, "sh"]
    with Server(model, "--threads", 1, wrapper=wrapper) as server:

        def outcome(mib):
            options = {"max_tokens": mib * 2**20 // (4 * VOCAB_SIZE), "return_logits": True}
            try:
                [reply] = Direct(server, "wide").call(
                    options | {"ignore_eos": True}, text_input="a"
                )
            except Refused as refusal:
                return str(refusal).partition(":")[0]
            return reply["logits"].nbytes >> 20

        with ThreadPoolExecutor(3) as callers:
            sizes = [18, 18, 18, 17, 20, 18]
            for size, got in zip(sizes, callers.map(outcome, sizes), strict=True):
                assert got in (size, "unavailable")
        assert [outcome(40), outcome(16), outcome(16)] == ["unavailable", 16, 16]
