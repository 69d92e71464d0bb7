"""The few changes to a workload that save most, and how to make each."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from perfmodel.advice.emit import FORMS
from perfmodel.core import schema
from perfmodel.core.calls import PACKED_CALL
from perfmodel.core.context import PROGRAM
from perfmodel.core.operation import KIND_COLUMNS, Operation
from perfmodel.io.text import number, percent
from perfmodel.workloads import display
from perfmodel.workloads.padding import MIN_GAIN

Row = dict[str, Any]
_CHANGES_SHOWN = 3  # For each GPU and pass.
_NAMES_SHOWN = 3
MIN_SHARE = 0.005  # Of the whole time. A smaller gain is not worth a change.


class Step(NamedTuple):
    words: str
    code: str = ""  # A command or a line of Python. It holds no text from the workload.


class Change(NamedTuple):
    part: str  # Such as "h100 at 16 tokens".
    what: str
    gain_us: float
    share: str  # Such as "4.0% of the total".
    steps: list[Step]

    @property
    def saving(self) -> str:
        return f"saves {number(self.gain_us / 1e3)} ms, {self.share}"

    def __str__(self) -> str:
        return f"On {self.part}, {self.what} {self.saving}."


class _Finding(NamedTuple):
    what: str
    gain_us: float
    steps: list[Step]


def best_changes(table: pd.DataFrame, model_options: Mapping[str, Sequence[str]]) -> list[Change]:
    """For each GPU and pass of a report's table, the largest gain first.

    `model_options` are the words that choose a GPU's model in a command, if not `--gpu NAME`.
    """
    changes = []
    for part, frame in display.parts(table):
        rows, gpu = schema.records(frame.dropna(subset="total_us")), frame["gpu"].iloc[0]
        findings = [_padding(row) for row in rows if row["padding_gain_us"]]
        findings += _kernel_findings(rows, model_options.get(gpu, ["--gpu", gpu]))
        findings += _unpacking(rows)
        whole = "the total" if frame["share"].notna().all() else "the predicted time"
        findings.sort(key=lambda finding: -finding.gain_us)
        for what, gain_us, steps in findings[:_CHANGES_SHOWN]:
            if (share := gain_us / frame["total_us"].sum()) >= MIN_SHARE:
                changes.append(Change(part, what, gain_us, f"{percent(share)} of {whole}", steps))
    return changes


def _padding(row: Row) -> _Finding:
    how = "Pad the weights with zeros once, when they are loaded, and slice the result."
    if row["layout"].startswith("n"):
        how = "Allocate the operands at the padded sizes, filled with zeros, and slice the result."
    what = f"{_gemm(row)}: padding to {display.padded_sizes(row)}"
    return _Finding(what, row["padding_gain_us"], [Step(how)])


def _unpacking(rows: list[Row]) -> list[_Finding]:
    slow = [row for row in rows if row.get("unpacking_gain_us")]
    if not slow:
        return []
    how = (
        f"These times are for {PACKED_CALL}, which suits only a few tokens. The gain is down to "
        "the time of the same layers in bf16. vLLM and SGLang run faster 4-bit kernels, such as "
        "Marlin. In PyTorch, unpack the weights before a long pass, at a cost that is not counted."
    )
    what = f"replacing PyTorch's slow 4-bit kernel for {_gemms(slow)}"
    return [_Finding(what, sum(row["unpacking_gain_us"] for row in slow), [Step(how)])]


def _kernel_findings(rows: list[Row], model: Sequence[str]) -> list[_Finding]:
    """One for all that `optimize` reaches, and one for each other GEMM with a better kernel."""
    gaining = [row for row in rows if (row["gain_us"] or 0) >= MIN_GAIN * row["total_us"]]
    gaining.sort(key=lambda row: -row["gain_us"])
    runnable = [row for row in gaining if _optimize_can_run(row)]
    # A layer's backward products get advice only if its forward product does.
    forward = {_layer_sizes(row) for row in runnable if row["layout"] == "tn"}
    linear = [row for row in runnable if _layer_sizes(row) in forward]
    findings = [_optimize(linear, model)] if linear else []
    for row in gaining:
        if row not in linear:
            what = f"{_gemm(row)}: switching to {row['best_kernel']}"
            steps = [_advise(row, model, "To get it"), *_triton_source(row)]
            findings.append(_Finding(what, row["gain_us"], steps))
    return findings


def _triton_source(row: Row) -> list[Step]:
    """A `triton.Config` is no kernel, so this says which one it is for."""
    operation = Operation.from_row(row)
    if row["best_backend"] != "triton" or operation.is_dense:
        return []
    file = "packed" if operation.dtype == "w4a16" else "grouped"
    words = f"That is a Config for perfmodel's own kernel, in collectors/{file}.py."
    if operation.is_grouped:
        words += " vLLM and SGLang run one like it, which `perfmodel moe` tunes."
    return [Step(words)]


def _optimize_can_run(row: Row) -> bool:
    is_plain = row["batch"] == 1 and not row["beta"] and row["dtype"] in ("bf16", "fp16")
    is_plain &= Operation.from_row(row).is_dense
    return is_plain and row["context"] == PROGRAM and row["best_backend"] in ("cublaslt", "cutlass")


def _layer_sizes(row: Row) -> tuple[int, int, int] | None:
    """The m, n and k of the linear layer that this is the product, or a gradient, of."""
    m, n, k = row["m"], row["n"], row["k"]
    return {"tn": (m, n, k), "tt": (m, k, n), "nt": (k, m, n)}.get(row["layout"])


def _optimize(rows: list[Row], model: Sequence[str]) -> _Finding:
    arguments = ["module"]
    if any(row["best_backend"] == "cutlass" for row in rows):
        arguments.append("cutlass=True")
    if model[0] == "--model":
        arguments.append(f"model={model[1]!r}")
    in_pytorch = Step(
        "For nn.Linear layers of these sizes. Short products gain only inside a CUDA graph:",
        f"perfmodel.torch.optimize({', '.join(arguments)})",
    )
    return _Finding(
        f"running the advised kernels for {_gemms(rows)}",
        sum(row["gain_us"] for row in rows),
        [in_pytorch, _advise(rows[0], model, "Outside PyTorch, to get the first of them")],
    )


def _advise(row: Row, model: Sequence[str], opening: str) -> Step:
    words = ["perfmodel", "advise", *(str(row[size]) for size in "mnk"), *model]
    for name, default in ("batch", 1), ("dtype", "bf16"), ("layout", "tn"), ("context", PROGRAM):
        if row[name] != default:
            words += [f"--{name}", str(row[name])]
    for name, value in Operation.from_row(row).to_row().items():
        if name in KIND_COLUMNS:
            words += [f"--{name.replace('_', '-')}", str(value)]
    if row["bias"]:
        words.append("--bias")
    form = next((form for form, able in FORMS.items() if row["best_backend"] in able), None)
    if form is None:
        return Step(f"{opening} with all its settings:", shlex.join(words))
    return Step(f"{opening} as code:", shlex.join([*words, "--emit", form]))


def _gemms(rows: list[Row]) -> str:
    names = [_gemm(row) for row in rows[:_NAMES_SHOWN]]
    if len(rows) > _NAMES_SHOWN:
        names.append(f"{len(rows) - _NAMES_SHOWN:,} more")
    return "; ".join(names)


def _gemm(row: Row) -> str:
    sizes = "{m}x{n}x{k}".format_map(row)
    return f"{display.label(row)} ({sizes})" if row["name"] else sizes
