import numpy as np
import pytest

from despina.backend.logits_hosts import PackedHost
from despina.convert import SourceSettings, prepare
from despina.errors import RequestError
from tests.support.tiny import tiny_checkpoint


def test_logits_too_large_to_send_are_refused_with_a_cure_that_works(tmp_path):
    prepared = prepare(str(tiny_checkpoint(tmp_path, vocab_size=8192)), SourceSettings())
    host = PackedHost(prepared.manifest.graph_path(prepared.folder).parent, threads=1)
    feeds = {"input_ids": np.full((5, 2000), 50)}

    with pytest.raises(RequestError, match=r"312 MiB.*256 MiB.*num_logits_to_keep"):
        host.run(feeds, ["logits"])
    answer = host.run(feeds | {"num_logits_to_keep": np.array([1])}, ["logits"])
    assert answer["logits"].shape == (5, 1, 8192)
