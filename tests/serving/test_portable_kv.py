from despina.convert import SourceSettings, prepare
from despina.runners import open_runner
from despina.serving.portable_kv import open_portable_kv
from despina.settings import DecoderSettings
from tests.support.families import write_case


def test_peers_with_other_windows_have_other_fingerprints(tmp_path):
    folder = str(write_case(tmp_path, "mistral"))

    def fingerprints(window):
        prepared = prepare(folder, SourceSettings(hf_overrides={"sliding_window": window}))
        runner = open_runner(prepared.folder, prepared.manifest, DecoderSettings(threads=1))
        return open_portable_kv(runner, "model", vocab_size=100).fingerprints

    assert fingerprints(10) == fingerprints(10) != fingerprints(40)
