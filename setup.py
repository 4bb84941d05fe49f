"""Builds the C++ kernels. They do not link libtorch, so they need no torch here and survive its upgrades."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

FOLDERS = {"owinca_kernels": "owinca_kernels", "owinca_models": "models", "owinca_train": "train"}
X86_FLAGS = {
    "csrc/avx2.cpp": ["-mavx2", "-mfma"],
    "csrc/avx512.cpp": [
        "-mavx512f",
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512vl",
        "-mfma",
        "-mprefer-vector-width=512",
    ],
}


def packages() -> list[str]:
    return [
        ".".join((name, *marker.parent.relative_to(folder).parts))
        for name, folder in FOLDERS.items()
        for marker in Path(folder).rglob("__init__.py")
    ]


def has_compiler() -> bool:
    """The kernels use the vector extensions of GCC and Clang, which MSVC lacks."""
    commands = [os.environ.get(name) or sysconfig.get_config_var(name) for name in ("CC", "CXX")]
    return sys.platform != "win32" and all(shutil.which(shlex.split(command)[0]) for command in commands)


def extension() -> Pybind11Extension:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    # On Linux this shares torch's OpenMP runtime. On macOS a second runtime aborts the process.
    threading = ["-fopenmp"] if sys.platform == "linux" else []
    return Pybind11Extension(
        "owinca_kernels._cpu",
        ["csrc/module.cpp", "csrc/threads.cpp", "csrc/portable.cpp", *(X86_FLAGS if x86 else ())],
        depends=sorted(str(header) for header in Path("csrc").glob("*.h")),
        cxx_std=17,
        extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", *threading],
        extra_link_args=threading,
    )


class BuildEachInstructionSet(build_ext):
    """Compiles the files in parallel, each with its own instruction set's flags."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], extra_postargs: list[str], **options: Any) -> list[str]:
            def compile_one(source: str) -> str:
                return compile_files(
                    [source], extra_postargs=extra_postargs + X86_FLAGS.get(source, []), **options
                )[0]

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extensions()


setup(
    packages=packages(),
    ext_modules=[extension()] if has_compiler() else [],
    cmdclass={"build_ext": BuildEachInstructionSet},
)
