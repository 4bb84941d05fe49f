"""The results of autotuning on disk: one JSON file for each device model and set of library versions."""

import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from owinca_kernels import native
from owinca_kernels.backend import warn_once

PACKAGE_DIRECTORY = Path(__file__).parents[1]


class Measurement(NamedTuple):
    """One call's kernel against the torch backend."""

    error: float
    kernel_seconds: float
    torch_seconds: float


def get_cache_directory() -> Path:
    if directory := os.environ.get("OWINCA_CACHE_DIR"):
        return Path(directory)
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "owinca")


@cache
def _hash_package() -> str:
    """An editable install changes its kernels without changing its version."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
        if path.suffix in (".py", ".json", ".so"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def describe_environment(device: torch.device) -> dict[str, object]:
    """What a measurement depends on, apart from its call."""
    environment: dict[str, object] = {"torch": str(torch.__version__), "owinca_kernels": _hash_package()}
    if device.type != "cuda":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        threads = torch.get_num_threads()
        return {
            "device": name,
            "instruction_set": native.get_instruction_set(),
            "threads": threads,
            **environment,
        }
    return {
        "device": torch.cuda.get_device_name(device),
        "triton": importlib.import_module("triton").__version__,
        "runtime": torch.version.hip or torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        **environment,
    }


class DeviceCache:
    """Readers need no lock, since the file is replaced atomically."""

    def __init__(self, device: torch.device) -> None:
        self.environment = describe_environment(device)
        digest = hashlib.sha256(json.dumps(self.environment).encode()).hexdigest()
        self.path = get_cache_directory() / f"autotune-{digest[:16]}.json"
        self.measurements: dict[str, Measurement] = {}  # by repr(CallSpec)
        self.rejections: dict[str, str] = {}  # by op name
        self.launch_configs: dict[str, dict[str, list[int]]] = {}  # as in gpu/launch_table.json
        self._read()

    def _read(self) -> None:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # it is measured again
            content = json.loads(self.path.read_bytes())
            self.measurements, self.rejections, self.launch_configs = (
                {key: Measurement(*map(float, values)) for key, values in content["measurements"].items()},
                dict(content["rejections"]),
                dict(content["launch_configs"]),
            )

    @contextmanager
    def update(self) -> Iterator[None]:
        """Lock and reread the file, and write it when the block ends, even by an exception.

        A process that waits here reuses the other's results, and does not disturb its timings.
        """
        from filelock import FileLock  # it imports asyncio, which nothing else here needs

        with ExitStack() as stack:
            with self._warn_on_os_error():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
                self._read()
                stack.callback(self._write)
            yield

    def _write(self) -> None:
        names = ("environment", "rejections", "launch_configs", "measurements")
        temporary_path = self.path.with_suffix(".tmp")
        with self._warn_on_os_error():
            temporary_path.write_text(json.dumps({name: getattr(self, name) for name in names}))
            temporary_path.replace(self.path)

    @contextmanager
    def _warn_on_os_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_once(
                f"owinca_kernels cannot save autotuning results in {self.path.parent} ({error.strerror}); "
                "set OWINCA_CACHE_DIR to a writable directory"
            )
