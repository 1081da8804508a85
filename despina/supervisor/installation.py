"""Finds a tritonserver, fits it to this Python, and checks that this machine can run it."""

import errno
import importlib.metadata
import importlib.util
import ipaddress
import logging
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from despina.errors import SetupError, quoted
from despina.machine import cache_dir, process_memory_limit
from despina.supervisor.processes import environment_with
from despina.supervisor.settings import TritonSettings

SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED_MEMORY_BYTES = 16 * 2**20
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Installation:
    """The files around a `bin/tritonserver`."""

    server: Path

    @classmethod
    def find(cls, server: Path | None) -> "Installation":
        """The given server, or else the one embedded in NVIDIA's wheel."""
        found = shutil.which(server or _embedded_server())
        if found is None:
            raise SetupError(
                f"{server} is not a program. Give --tritonserver the path of a bin/tritonserver, "
                "or leave it out to use the embedded one."
            )
        installation = cls(Path(found).resolve())
        installation._check()
        return installation

    @property
    def working_folder(self) -> Path:
        """Triton's Python imports from its working folder first, so that is never the user's."""
        return self.server.parent

    def link_into(self, folder: Path, is_restricted: bool) -> dict[str, str]:
        """Makes `folder` a backend directory for this Python, and returns its environment."""
        (folder / "python").mkdir(parents=True)
        for backend in self._backends.iterdir():
            if backend.name != "python":
                (folder / backend.name).symlink_to(backend)
        for file in {*(self._backends / "python").iterdir(), self._stub}:
            (folder / "python" / file.name).symlink_to(file)
        preloads = ["utf8_locale.so", "privacy.so", "whole_configs.so"]
        preloads += [*["load_by_name.so"] * is_restricted, "ask_manager.so"]
        for name in preloads:  # Linked, since LD_PRELOAD cannot hold a path with a space.
            (folder / name).symlink_to(_own_library(name))
        return self._environment(LD_PRELOAD=":".join(str(folder / name) for name in preloads))

    def _environment(self, **paths: str) -> dict[str, str]:
        """The stub takes its packages from the first `python3` on PATH."""
        paths["PATH"] = str(Path(sys.executable).parent)
        if self._is_embedded:
            bundled = self._backends.parents[2] / "nvidia_pytriton.libs"
            paths["LD_LIBRARY_PATH"] = f"{bundled}:{_libpython_folder()}"
        # glibc reserves 64 MiB of addresses for each thread's heap, which `ulimit -v` counts.
        heaps = {"MALLOC_ARENA_MAX": "2"} if process_memory_limit() else {}
        return environment_with(**paths) | {
            **heaps,
            # ONNX Runtime has the cores. Idle BLAS threads would spin beside it.
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
            # As the user gave it, it may be relative to our working folder.
            "DESPINA_CACHE_DIR": str(cache_dir()),
        }

    @property
    def _backends(self) -> Path:
        return self.server.parent.parent / "backends"

    @property
    def _is_embedded(self) -> bool:
        return (self._backends.parent / "python_backend_stubs").is_dir()

    @property
    def _stub(self) -> Path:
        if self._is_embedded:
            return self._backends.parent / "python_backend_stubs" / _PYTHON / _STUB
        return self._backends / "python" / _STUB

    def _check(self) -> None:
        """Triton reports none of these faults: it hangs, or answers with empty tensors."""
        if not self._stub.exists():
            raise SetupError(
                f"{self.server} has no Python backend: {self._stub} is missing. Give "
                "--tritonserver a Triton that has one, or leave it out to use the embedded one."
            )
        if self._is_embedded:
            self._check_packages()
        trial = self._try(str(self._stub))
        if "shared libraries" in trial.stderr or "not found" in trial.stderr:
            raise SetupError(
                "Triton's Python backend cannot run on this system. It needs glibc 2.35 or newer "
                f"and every library named here: {trial.stderr.splitlines()[0]}"
            )

    def _check_packages(self) -> None:
        numpy_version = importlib.metadata.version("numpy")
        if not numpy_version.startswith("1."):
            raise SetupError(
                f"The embedded Triton needs NumPy 1, but NumPy {numpy_version} is installed. Run "
                "pip install 'numpy<2', or name a newer Triton with --tritonserver."
            )
        if self._try("env", "python3", "-I", "-c", "import despina").returncode:
            raise SetupError(
                "Triton's Python cannot import Despina, since it ignores PYTHONPATH and "
                "pip install --user. Install Despina in a virtual environment, or with pipx."
            )

    def _try(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self.working_folder,
            env=self._environment(),
            capture_output=True,
            text=True,
            errors="replace",
        )


def _own_library(name: str) -> Path:
    """The loader would only warn of a missing one, and carry on without it."""
    library = Path(__file__).with_name(name)
    if not library.exists():
        raise SetupError(
            f"{library} has not been built. Install Despina again, or in a checkout run "
            "python -m despina.kernels.compiler."
        )
    return library


def _embedded_server() -> Path:
    # Only the wheel's binaries are used, so its Python package is located and never imported.
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise SetupError(
            "No Triton is installed. Run pip install nvidia-pytriton==0.7.0, or name your own "
            "with --tritonserver."
        )
    return Path(package.origin).parent / "tritonserver/bin/tritonserver"


def _libpython_folder() -> Path:
    library = f"libpython{_PYTHON}.so.1.0"
    built_for = Path(sysconfig.get_config_var("LIBDIR"))
    architecture = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (built_for, built_for / architecture, Path(sys.base_prefix, "lib")):
        if (folder / library).exists():
            return folder
    raise SetupError(
        f"Triton needs Python's shared library, and {library} is not in {built_for}. Install it "
        f"(on Debian and Ubuntu: apt install libpython{_PYTHON}), or use a Python that was built "
        "with --enable-shared."
    )


def check_machine(settings: TritonSettings) -> Installation:
    """Raises `SetupError` for whatever would keep Triton from starting."""
    for flag, port in settings.ports.items():
        if flag == "--triton-http-port" and settings.triton_http_host is not None:
            check_port(settings.triton_http_host, port, flag, "--triton-http-host")
        else:
            check_port(settings.triton_host, port, flag)
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < _MIN_SHARED_MEMORY_BYTES:
        raise SetupError(
            f"Triton passes tensors through {SHARED_MEMORY}, which has only {free // 2**20} MiB "
            "free. Make room there; in a container, set --shm-size or shm_size to 1g."
        )
    return Installation.find(settings.tritonserver)


def warn_if_exposed(settings: TritonSettings) -> None:
    hosts = [settings.triton_host, *([settings.http_host] if settings.http_port else [])]
    if settings.api_key or all(map(_is_loopback, hosts)):
        return
    log.warning(
        "Triton is open to other machines, and whoever reaches it can %s. Set an --api-key.",
        "run code here" if settings.triton_unrestricted else "use and unload its models",
    )


def check_port(host: str, port: int, flag: str, host_flag: str = "--triton-host") -> None:
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            cause = f"Port {port} is in use. Stop what uses it, or choose another"
        elif code == errno.EACCES:
            cause = f"Port {port} needs privileges. Choose one above 1023"
        else:
            raise SetupError(
                f"{quoted(host)} is not an address of this machine. Choose one with "
                f"{host_flag}, such as 127.0.0.1 or 0.0.0.0."
            ) from error
        raise SetupError(f"{cause} with {flag}.") from error


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
