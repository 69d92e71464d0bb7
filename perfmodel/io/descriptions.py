"""GPU descriptions that travel with data: an unlisted card's lies beside its measurements."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from perfmodel.core.gpu import FORMAT_VERSION, Gpu, find_gpu, known_gpus, read_gpu
from perfmodel.io.atomic import replacing


def to_toml(gpu: Gpu) -> str:
    """JSON's strings, numbers and lists are TOML too."""

    def entries(values: dict[str, object], quote: bool) -> list[str]:
        return [
            f"{json.dumps(key) if quote else key} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in values.items()
            if value and not isinstance(value, dict)
        ]

    lines = entries({"version": FORMAT_VERSION, **asdict(gpu)}, quote=False)
    lines += ["", "[peak_tflops]", *entries({**gpu.peak_tflops}, quote=False)]
    lines += ["", "[sources]", *entries({**gpu.sources}, quote=True)]
    return "\n".join(lines) + "\n"


def keep_beside(gpu: Gpu, data: Path) -> None:
    path = data.with_name(f"{gpu.name}.toml")
    if gpu.name not in known_gpus() and not path.exists():
        with replacing(path) as scratch:
            scratch.write_text(to_toml(gpu), encoding="utf-8")


def find_beside(name: str, data: Iterable[Path]) -> Gpu:
    """The listed GPU of that name, or the description beside one of the data files."""
    if name not in known_gpus():
        for path in (file.with_name(f"{name}.toml") for file in data):
            if path.exists():
                return read_gpu(path)
    return find_gpu(name)
