"""Compiling the kernel. The package's build runs this, so it imports only the standard library."""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = sorted(HERE.glob("c/*.c"))
LIBRARY = HERE / "libbatchwire.so"
# Fused multiply-adds would make the resizing's weights differ between CPUs. Loops that choose
# between floats are vectorised only if nothing may trap.
FLAGS = (
    "-std=gnu11",
    "-O3",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
)
_AVX2 = ("-mavx2", "-mbmi", "-mbmi2", "-mfma", "-mmovbe")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vbmi")
X86_FLAGS = {"avx2.c": _AVX2, "avx512.c": (*_AVX2, *_AVX512)}


def compile_objects(compiler: Sequence[str], machine: str, folder: Path) -> list[str]:
    objects = []
    for source in SOURCES:
        wide = X86_FLAGS.get(source.name, ()) if machine == "x86_64" else ()
        objects.append(str(folder / f"{source.stem}.o"))
        subprocess.run([*compiler, *FLAGS, *wide, "-c", source, "-o", objects[-1]], check=True)
    return objects


def build(compiler: Sequence[str], target: Path = LIBRARY) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        objects = compile_objects(compiler, platform.machine(), Path(folder))
        draft = Path(folder, target.name)
        subprocess.run([*compiler, "-shared", *objects, "-o", draft], check=True)
        draft.replace(target)  # a running server keeps the one that it has mapped


if __name__ == "__main__":
    build(sys.argv[1:] or ["cc"])
