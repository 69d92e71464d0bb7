"""Compiles kernels into cached shared libraries. This needs nvcc, but no GPU."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from perfmodel import resources
from perfmodel.backends.base import Recipe
from perfmodel.core.errors import PerfmodelError
from perfmodel.io.atomic import replacing

_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr")
_LINK_FLAGS = ("-shared", "-cudart=shared", "-Xcompiler=-fPIC")
_TIMEOUT_S = 1200


@dataclass(frozen=True)
class BuildFailure:
    reason: str


@dataclass(frozen=True)
class Toolchain:
    nvcc: str
    includes: tuple[Path, ...]
    digest: str


def default_cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PERFMODEL_CACHE") or Path(base, "perfmodel", "kernels"))


@cache
def find_toolchain(needs_cutlass: bool) -> Toolchain:
    cuda_home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=cuda_home / "bin")
    if nvcc is None:
        raise PerfmodelError(
            "nvcc is missing. Install the CUDA Toolkit (12 or later) and put nvcc on PATH or set "
            "CUDA_HOME, or build on another machine with --build-only and copy the --cache folder"
        )
    versions = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not needs_cutlass:
        return Toolchain(nvcc, (), _digest(versions))
    try:
        wheel = metadata.distribution("nvidia-cutlass")
    except metadata.PackageNotFoundError:
        raise PerfmodelError(
            "the CUTLASS headers are missing. In perfmodel's checkout, run: pip install '.[build]'"
        ) from None
    source = Path(str(wheel.locate_file("cutlass_library/source")))
    includes = (source / "include", source / "tools" / "util" / "include")
    return Toolchain(nvcc, includes, _digest(versions + wheel.version))


def library_path(recipe: Recipe, cache_dir: Path) -> Path:
    """Where the library is or will be. Its name covers source, flags, target and compiler.

    A machine with no toolchain of its own takes the newest build that was copied to it.
    """
    source = (resources.KERNEL_SOURCES / recipe.source).read_text(encoding="utf-8")
    stem = f"{Path(recipe.source).stem}-{_digest(source + ' '.join(_flags(recipe)))}"
    try:
        return cache_dir / f"{stem}-{find_toolchain(recipe.needs_cutlass).digest}.so"
    except PerfmodelError:
        copies = sorted(cache_dir.glob(f"{stem}-*.so"), key=lambda path: path.stat().st_mtime)
        if not copies:
            raise
        return copies[-1]


def build(
    recipes: Iterable[Recipe],
    cache_dir: Path,
    jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[Recipe, Path | BuildFailure]:
    """Builds what the cache lacks, in parallel. One kernel's failure does not stop the others."""
    paths = {recipe: library_path(recipe, cache_dir.resolve()) for recipe in set(recipes)}
    results: dict[Recipe, Path | BuildFailure] = dict(paths)
    missing = [recipe for recipe, path in paths.items() if not path.exists()]
    pool = ThreadPoolExecutor(jobs or _default_jobs())
    try:
        futures = {pool.submit(_compile, recipe, paths[recipe]): recipe for recipe in missing}
        if missing:
            on_progress(0, len(missing))
        for done, future in enumerate(as_completed(futures), 1):
            results[futures[future]] = future.result()
            on_progress(done, len(missing))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _default_jobs() -> int:
    # One CUTLASS kernel takes nvcc about 3 GB.
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count() or 1, memory // (4 << 30)))


def _flags(recipe: Recipe) -> list[str]:
    target = f"-gencode=arch=compute_{recipe.arch},code=sm_{recipe.arch}"
    return [*_FLAGS, *_LINK_FLAGS, target, *(f"-D{k}={v:d}" for k, v in recipe.macros)]


def _compile(recipe: Recipe, path: Path) -> Path | BuildFailure:
    toolchain = find_toolchain(recipe.needs_cutlass)
    command = [toolchain.nvcc, *_flags(recipe), *(f"-I{folder}" for folder in toolchain.includes)]
    command.append(str(resources.KERNEL_SOURCES / recipe.source))
    try:
        with replacing(path) as scratch:
            subprocess.run(
                [*command, "-o", str(scratch)],
                capture_output=True,
                text=True,
                check=True,
                timeout=_TIMEOUT_S,
            )
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines() or [f"nvcc exited with {error.returncode}"]
        return BuildFailure(next((line for line in lines if "error" in line), lines[-1]))
    except subprocess.TimeoutExpired:
        return BuildFailure(f"nvcc took more than {_TIMEOUT_S} s")
    return path


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def store_library(name: str, content: bytes) -> Path:
    """Puts a library that was built elsewhere into this machine's cache."""
    path = default_cache() / Path(name).name
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path.resolve()
