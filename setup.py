"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("worker/kernels/csrc")


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/O2", "/std:c11", "/fp:precise"]
        else:
            # Without contraction, every copy of a loop rounds alike: batch invariance needs that.
            ext.extra_compile_args = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-pthread"]
            ext.extra_link_args = ["-pthread"]
            ext.libraries = ["m"]
            self._compile_in_parallel()
        super().build_extension(ext)

    def _compile_in_parallel(self) -> None:
        """Give each core a source file. setuptools itself builds only whole extensions that way."""
        compile_in_turn = self.compiler.compile

        def compile_sources(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                results = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [object_file for [object_file] in results]

        self.compiler.compile = compile_sources


setup(
    # A plain C library, loaded with ctypes: it depends on neither Python's ABI nor torch's.
    ext_modules=[
        Extension(
            "worker.kernels._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            optional=True,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
