# Sourced by ./serve and ./test, which set $root to the checkout.
# `prepare_environment [EXTRA]` makes .venv, and installs again when what it came from has changed.

venv="$root/.venv"
# What the machine lacks, apart from Python packages.
tools="$root/.venv-tools"
uv_version=0.13.15

fail() {
    echo "despina: $*" >&2
    exit 1
}

is_supported() {
    "$1" -I -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null
}

# Debian and Ubuntu put venv's pip, and the shared library that Triton needs, in packages of their own.
is_complete() {
    "$1" -I -c 'import ensurepip, glob, sys, sysconfig
folder, name = sysconfig.get_config_var("LIBDIR"), "libpython3.%d.so.1.0" % sys.version_info[1]
places = (folder, folder + "/*", sys.base_prefix + "/lib")
sys.exit(not any(glob.glob(place + "/" + name) for place in places))' 2>/dev/null
}

# Unpacks some of the distribution's packages, and those that they need, into $tools/system.
# This needs no root, and changes nothing outside $tools.
unpack_packages() (
    echo "Fetching $* into $tools." >&2
    rm -rf "$tools/download"
    mkdir -p "$tools/system" "$tools/download/lists/partial" "$tools/download/archives/partial"
    cd "$tools/download" || exit
    if command -v apt-get; then
        packages=$*
        set -- -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" \
            -o Dir::Cache::Archives="$PWD/archives" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)"
        apt-get "$@" update &&
            apt-get "$@" install --download-only --reinstall --no-install-recommends $packages || exit
        for file in archives/*.deb; do dpkg-deb --extract "$file" ../system || exit; done
    else
        dnf --quiet download --resolve "$@" || exit
        for file in *.rpm; do rpm2archive - <"$file" | tar -xz -C ../system || exit; done
    fi
    rm -rf "$tools/download"
) >/dev/null

# `provide_program PROGRAM PACKAGE...` puts it on PATH, from those packages if the machine lacks it.
provide_program() {
    PATH="$PATH:/usr/sbin:$tools/bin"
    command -v "$1" >/dev/null && return
    (shift && unpack_packages "$@") || return
    mkdir -p "$tools/bin"
    cat >"$tools/bin/$1" <<END
#!/bin/sh
system=\${0%/*}/../system/usr
libraries=lib/$(uname -m)-linux-gnu
# Chromium's own launcher looks for it only in /usr/lib. It also needs PulseAudio's parts, and a font.
PATH=\$system/lib/$1:\$system/sbin:\$system/bin
LD_LIBRARY_PATH=\$system/\$libraries:\$system/../\$libraries:\$system/\$libraries/pulseaudio:\$system/lib64
export LD_LIBRARY_PATH FONTCONFIG_PATH=\$system/../etc/fonts XDG_DATA_HOME=\$system/share
exec $1 "\$@"
END
    chmod +x "$tools/bin/$1"
}

# The machine's own uv, or else one that pip installs into $tools.
find_uv() {
    command -v uv && return
    if ! [ -x "$tools/uv/bin/uv" ]; then
        if python3 -I -m venv --clear "$tools/pip" >/dev/null 2>&1; then
            set -- "$tools/pip/bin/python" -I -m pip
        else
            unpack_packages python3-pip-whl || return
            set -- "$tools"/system/usr/share/python-wheels/pip-*.whl
            set -- python3 -I "$1/pip"
        fi
        "$@" install --quiet --disable-pip-version-check --target "$tools/uv" "uv==$uv_version" >&2 ||
            return
    fi
    echo "$tools/uv/bin/uv"
}

download_python() {
    echo "This machine has no complete Python 3.11 or 3.12, so uv will download one." >&2
    uv=$(find_uv) || return
    # Not in the working folder, whose uv.toml could name any program as the Python to download.
    (cd / && "$uv" run --no-project --python-preference only-managed --python 3.12 \
        python -I -c 'import sys; print(sys.executable)')
}

find_python() {
    if [ -n "${DESPINA_PYTHON:-}" ]; then
        is_supported "$DESPINA_PYTHON" || fail "DESPINA_PYTHON must name a Python 3.11 or 3.12."
        echo "$DESPINA_PYTHON"
        return
    fi
    for candidate in python3 python3.12 python3.11 \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[12]*/bin/python3; do
        if is_supported "$candidate" && is_complete "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    download_python ||
        fail "Triton needs Python 3.11 or 3.12 with its shared library, and none could be" \
            "downloaded. Install one and set DESPINA_PYTHON to it, or install uv and set" \
            "UV_PYTHON_INSTALL_MIRROR to a mirror that this machine can reach."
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

install_despina() {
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

# Sets $has_installed, since an installation also compiles the C.
prepare_environment() {
    extra="${1:-}"
    wanted=$(fingerprint)
    has_installed=false
    if [ "$(cat "$venv/installed$extra" 2>/dev/null)" != "$wanted" ] || ! [ -x "$venv/bin/python" ]; then
        install_despina
        has_installed=true
    fi
    # pip does this for all but a checkout. With PYTHONDONTWRITEBYTECODE, every start would.
    "$venv/bin/python" -I -m compileall -qq "$root/despina" "$root/gateway" || true
}
