import shlex
import shutil

import pytest

from despina.kernels import compiler


@pytest.mark.parametrize(
    ("gnu", "clang", "is_taken"), [(10, 0, False), (11, 0, True), (4, 11, False), (4, 12, True)]
)
def test_a_compiler_that_is_too_old_gives_way_to_zig(tmp_path, monkeypatch, gnu, clang, is_taken):
    real = shlex.join([shutil.which("aarch64-linux-gnu-gcc"), "-U__GNUC__"])
    cc = tmp_path / "cc"
    cc.write_text(f'#!/bin/sh\nexec {real} -D__GNUC__={gnu} -D__clang_major__={clang} "$@"\n')
    cc.chmod(0o755)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.system_compiler() == (["cc"] if is_taken else None)
