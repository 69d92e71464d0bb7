"""From a model's config.json to the files that a framework loads."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from perfmodel import backends
from perfmodel.api import AnyModel, as_model
from perfmodel.core.context import PROGRAM
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.operation import DTYPES
from perfmodel.io.atomic import check_writable, replacing
from perfmodel.moe import measuring
from perfmodel.moe.choosing import DOUBT, Choice, choose
from perfmodel.moe.frameworks import Framework, find_framework
from perfmodel.moe.layer import Layer
from perfmodel.moe.settings import KEYS, SCALED
from perfmodel.physics.fused import shipped
from perfmodel.predictor.fitted import Fitted
from perfmodel.predictor.grouped import grouped_parts
from perfmodel.predictor.part import UNMEASURED
from perfmodel.predictor.routing import scope_tiers
from perfmodel.predictor.scope import Scope
from perfmodel.progress import Progress, silent
from perfmodel.workloads.experts import expert_layer

if TYPE_CHECKING:
    import pandas as pd


class TunedFile(NamedTuple):
    path: Path  # Within the folder that the framework is given.
    layer: Layer
    choices: list[Choice]

    def text(self) -> str:
        entries = {c.tokens: dict(zip(KEYS, c.setting, strict=True)) for c in self.choices}
        return json.dumps(entries, indent=4) + "\n"


@dataclass(frozen=True)
class Tuning:
    framework: Framework
    gpu: Gpu
    files: list[TunedFile]
    has_rows: bool = False  # Whether the times rest on a card's rows of our grouped kernel alone.
    is_measured: bool = False

    def measured(self, progress: Progress = silent) -> "Tuning":
        """With the fastest of each shortlist, as timed on the first GPU that CUDA sees."""
        with measuring.open_worker(self.gpu) as worker:
            files = [
                f._replace(
                    choices=measuring.measured(worker, f.layer, f.choices, self.gpu, progress)
                )
                for f in self.files
            ]
        return replace(self, files=files, is_measured=True)

    def paths(self, folder: str | Path, force: bool = False) -> list[Path]:
        """Where `write` would write. An error if it may not."""
        paths = [Path(folder) / file.path for file in self.files]
        for path in paths:
            if path.exists() and not force:
                raise PerfmodelError(f"{path} exists. Choose another folder, or give --force")
            check_writable(path)
        return paths

    def write(self, folder: str | Path, force: bool = False) -> list[Path]:
        paths = self.paths(folder, force)
        for path, file in zip(paths, self.files, strict=True):
            with replacing(path) as scratch:
                scratch.write_text(file.text(), encoding="utf-8")
        return paths

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {
                "experts": file.layer.experts + file.layer.shared,
                "tokens": choice.tokens,
                **choice.setting._asdict(),
                "time_us": choice.time_us,
                "default_us": choice.default_us,
                "gain": choice.gain,
                "is_default": choice.setting == choice.default,
                "basis": "measured" if self.is_measured else "predicted",
            }
            for file in self.files
            for choice in file.choices
        )

    @property
    def notes(self) -> list[str]:
        title, notes = self.framework.title, []
        if self.is_measured:
            notes.append(f"The times are of perfmodel's own kernel, which is like {title}'s.")
        else:
            notes.append(
                "The times are predicted, for both products under even routing. The default stays "
                f"where the gain would be under {DOUBT:.0%}."
            )
            if self.has_rows:
                notes.append(
                    f"They rest on rows of perfmodel's own kernel, which is like {title}'s."
                )
        for file in self.files:
            if file.layer.shared:
                notes.append(
                    f"{title} may run the shared expert with the others, and then loads the file "
                    f"with E={file.layer.experts + file.layer.shared}."
                )
            if file.path.name in shipped().tuned_names[self.framework.name]:
                notes.append(
                    f"{title} {self.framework.release} ships a tuned {file.path.name}, and ours "
                    "would take its place. The gains are over the default, not over that file: "
                    "keep theirs if it was tuned for this model."
                )
        return notes + self.framework.cautions(self.files[0].layer.dtype)

    def __repr__(self) -> str:
        return "\n".join([self.to_frame().round(2).to_string(index=False), "", *self.notes])


def tune_moe(config: str | Path, gpu: AnyModel, framework: str, tp: int = 1) -> Tuning:
    """The fused kernel's settings for a model's experts, on one of `tp` GPUs. Needs no GPU.

    `gpu` is a card's name, or a model of your own. `framework` is "vllm" or "sglang". The result's
    `write(folder)` saves the files.
    """
    target, fitted = find_framework(framework), as_model(gpu).fitted
    card = fitted.gpu
    layer = _read_layer(Path(config), tp, card)
    scope = _triton_scope(fitted, layer, target)
    layers = [layer._replace(shared=0)]
    if layer.shared and target.fuses_shared:
        layers.append(layer)
    files = []
    for each in layers:
        experts, device = each.experts + each.shared, card.device_names[0]
        path = target.subfolder / target.file_name(experts, each.intermediate, each.dtype, device)
        files.append(TunedFile(path, each, choose(each, scope, target)))
    return Tuning(target, card, files, has_rows=scope.basis != UNMEASURED)


def _triton_scope(fitted: Fitted, layer: Layer, target: Framework) -> Scope:
    """The frameworks' own kernel where that is modelled, unless the user has timed ours."""
    card = fitted.gpu
    if not card.device_names:
        raise PerfmodelError(f"the file is named after a card, and {card.name} has no device_names")
    parts = grouped_parts(fitted, layer.operation.covered_as)
    if parts and not _is_retrained(fitted, parts[0].key):
        return Scope(card, parts[0], parts[0].coverage[0], layer.operation)
    for tier in scope_tiers(fitted, layer.operation, PROGRAM):
        for scope in tier:
            if scope.part.backend == "triton":
                return scope
    raise PerfmodelError(
        f"the kernel for experts is modelled on {' and '.join(shipped().gpus)} only. For "
        f"{card.name}, run {target.title}'s own {target.tuner} on the card. Or run `perfmodel "
        "collect triton_grouped` and `perfmodel train`, and give the result as --model"
    )


def _is_retrained(fitted: Fitted, key: tuple[str, str, str]) -> bool:
    """Whether it has such a part, and not the shipped model's."""
    own, stock = (
        [part.physics.constants for part in model.parts if part.key == key]
        for model in (fitted, as_model(fitted.gpu.name).fitted)
    )
    return bool(own) and own != stock


def _read_layer(config: Path, tp: int, gpu: Gpu) -> Layer:
    found = expert_layer(config, tp)
    if found.stands_for or found.dtype not in ("bf16", "fp16", SCALED):
        raise PerfmodelError(
            f"{config}: its experts are in {found.stands_for or found.dtype}. Only bf16, fp16 "
            "and fp8 with a scale for each 128x128 weights are modelled"
        )
    shared = int(found.shared_intermediate == found.intermediate)
    layer = Layer(found.experts, found.top_k, found.hidden, found.intermediate, found.dtype, shared)
    multiple = backends.get("triton").alignment(Kernel("triton"), layer.operation)
    if found.hidden % multiple or found.intermediate % multiple:
        raise PerfmodelError(
            f"{config}: on one GPU an expert is {found.hidden} by {found.intermediate}, and in "
            f"{found.dtype} both must be multiples of {multiple}"
            + (". Try a smaller --tp" if tp != 1 else "")
        )
    weights = 3 * found.experts * found.hidden * found.intermediate
    if weights * DTYPES[found.dtype].weight_bytes > gpu.memory_gb * 2**30:
        raise PerfmodelError(f"{config}: one layer's experts do not fit on {gpu.name}. Raise --tp")
    return layer
