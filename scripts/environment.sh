# Sourced by ./serve and ./test, which set $root to the checkout.
# `prepare_environment [EXTRA]` makes .venv, and installs again when what it came from has changed.

venv="$root/.venv"

fail() {
    echo "despina: $*" >&2
    exit 1
}

is_supported() {
    "$1" -I -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null
}

find_python() {
    if [ -n "${DESPINA_PYTHON:-}" ]; then
        set -- "$DESPINA_PYTHON"
    else
        set -- python3 python3.12 python3.11 \
            "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[12]*/bin/python3
    fi
    for candidate in "$@"; do
        if is_supported "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    fail "Python 3.11 or 3.12 is needed, since the embedded Triton needs NumPy 1. Install one," \
        "and if it is not on PATH, set DESPINA_PYTHON to it."
}

make_environment() {
    python=$(find_python)
    "$python" -I -m venv --clear "$venv" ||
        fail "$python cannot make an environment. On Debian and Ubuntu: apt install python3-venv"
}

fingerprint() {
    (cd "$root" && pwd && cat pyproject.toml constraints.txt hatch_build.py \
        despina/kernels/compiler.py despina/kernels/src/*.[ch] despina/supervisor/*.c) | cksum
}

prepare_environment() {
    extra="${1:-}"
    wanted=$(fingerprint)
    if [ "$(cat "$venv/installed$extra" 2>/dev/null)" = "$wanted" ] && [ -x "$venv/bin/python" ]; then
        return
    fi
    [ "$(uname -s)" = Linux ] || fail "Triton runs only on Linux. Elsewhere, use docker compose up."
    if ! is_supported "$venv/bin/python" || ! [ -x "$venv/bin/pip" ]; then
        make_environment
    fi
    echo "Installing Despina into $venv. This takes a minute or two." >&2
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint constraints.txt --editable ".${extra:+[$extra]}") ||
        fail "The installation failed; pip's reason is above."
    echo "$wanted" | tee "$venv/installed" >"$venv/installed$extra"
}
