"""Which of our columns a table's header means, in any case and spacing."""

import re
from collections.abc import Hashable
from functools import lru_cache

from perfmodel.core.kernel import KERNEL_COLUMNS, KERNEL_NUMBER_COLUMNS
from perfmodel.core.operation import OPERATION_COLUMNS
from perfmodel.core.problem import SIZE_COLUMNS

PROBLEM_COLUMNS = (*SIZE_COLUMNS, "dtype", "layout")  # Those that every normalized table has.
SCALAR_COLUMNS = ("alpha", "beta")  # D = alpha x A x B + beta x C. Empty means 1 and 0.
MEASURED_COLUMNS = ("runtime_us", "sustained_us", "power_w", "energy_j")
COUNTER_COLUMNS = ("dram_bytes", "l2_bytes", "l2_hit_rate")
WHOLE_COLUMNS = (*SIZE_COLUMNS, *KERNEL_NUMBER_COLUMNS, "count")
# What `advise` reads of a table, and what `predict` does.
ADVISE_COLUMNS = (*SIZE_COLUMNS, *OPERATION_COLUMNS, "gpu", "context")
PREDICT_COLUMNS = (*ADVISE_COLUMNS, *KERNEL_COLUMNS)
# A normalized table has these under our names, however they were spelled.
RENAMED_COLUMNS = (*PREDICT_COLUMNS, *MEASURED_COLUMNS, *COUNTER_COLUMNS, "status")
# What our own collectors, importers and reports write beside those.
RECORDED_COLUMNS = (
    "mode", "reason", "kernel_name", "spread", "launches", "check_error", "verified", "winner",
    "sm_mhz", "temperature_c", "throttle", "idle_power_w", "power_limit_w", "steady", "window_s",
    "after_sparse", "gpu_name", "board", "measured_at", "row_id", "credit", "planned_solution",
    "profiled_us", "dram_read_bytes", "dram_write_bytes", "smem_bytes", "registers", "occupancy",
    "blocks_per_sm", "library_version", "driver_version", "cuda_version", "torch_version",
    "cublas_version", "cutlass_version", "nvcc_version", "triton_version",
)  # fmt: skip

TIME_UNITS = {
    "ns": ("ns", "nsec", "nanoseconds"),
    "us": ("us", "usec", "microseconds"),
    "ms": ("ms", "msec", "milliseconds"),
    "s": ("s", "sec", "secs", "seconds"),
}

_SPELLINGS = {
    "batch": "batch_count batch_size batch_dim batches num_batch num_batches n_batch n_batches "
    "bs bsz b",
    "dtype": "data_type precision type torch_dtype gemm_dtype element_type elem_type input_dtype "
    "input_type in_dtype in_type a_type a_dtype dtype_a type_a",
    "bias": "has_bias use_bias with_bias",
    "gpu": "gpu_name gpu_model gpu_type device device_name card hardware hw accelerator",
    "backend": "provider library lib implementation impl",
    "schedule": "kernel_schedule",
    "solution": "solution_index solution_id",
    "stages": "num_stages n_stages",
    "warps": "num_warps n_warps",
    "split_k": "split_k_slices k_split num_k_split",
    "group_m": "group_size_m",
    "pdl": "use_pdl",
    "raster": "raster_order",
    "swizzle": "swizzle_size",
    "power_w": "power_watts watts avg_power_w",
    "energy_j": "energy_joules joules",
    "experts": "num_experts n_experts num_local_experts n_routed_experts expert_count",
    "top_k": "num_experts_per_tok experts_per_token",
    "sparsity": "sparse is_sparse",
    # The rest are read where they are needed, and keep their own headers.
    "count": "counts calls call_count num_calls n_calls no_of_calls number_of_calls of_calls "
    "invocations occurrences instances quantity qty",
    "name": "layer layer_name label op op_name",
    "trans_a": "transpose_a a_transpose a_trans",
    "trans_b": "transpose_b b_transpose b_trans",
    "tile": "tile_size tile_shape cta_tile cta_shape threadblock_shape block_shape block_tile",
    "cluster": "cluster_shape cluster_size",
    "weight_dtype": "weights_dtype weight_type w_dtype b_type b_dtype dtype_b type_b",
    "quantization": "quantisation quant quant_type quant_method",
}
_AXIS_SPELLINGS = {
    "#": "size_# dim_# #_size #_dim problem_# problem_size_#",
    "tile_#": "block_# block_size_# blk_# b# cta_# tile_size_# threadblock_# #_tile #_block",
}
# Words that have other uses too. Such a header counts only if one of its values fits.
_CARD = r"nvidia|amd|geforce|tesla|instinct|radeon|[rg]tx|\b(g?[abhlpvt]|mi) ?\d"
_FITTING_VALUES = {
    "b": r"^\d",
    "type": r"^(torch\.)?((b?float|(nv|mx)?fp|b?f|u?int|tf|complex)(4|8|16|32|64)|w\d+a\d|e4m3"
    r"|(float|half|double|single)$)",
    "tile": r"^\(?\d+( ?[x,] ?\d+){0,2}\)?$",
    "cluster": r"^\(?\d+( ?[x,] ?\d+){1,2}\)?$",
}
_RESEMBLES = re.compile(
    r"batch|type|prec|quant|count|calls|repe|gpu|card|device|hardware|tile|block|cluster|stage"
    r"|warp|split|trans|layout|expert|spars|^(b|bs|hw|reps|freq\w*)$"
)
_TIME = re.compile(
    r"(?:avg|average|mean|median|gpu|cuda|kernel|gemm|measured|run|exec|execution|elapsed)*"
    r"(latency|time|duration|elapsed|)(?:avg|mean|median)?(?:in)?"
    rf"({'|'.join(word for words in TIME_UNITS.values() for word in words)}|)"
)


def plain_name(header: object) -> str:
    """`Runtime (µs)` becomes `runtime_us`."""
    words = re.findall(r"[^\W_]+", str(header).lower().replace("µ", "u").replace("\u03bc", "u"))
    return "_".join(words)


@lru_cache(maxsize=1024, typed=True)
def squeezed(header: Hashable) -> str:
    """`BatchSize`, `batch size` and `BATCH_SIZE` all become `batchsize`."""
    return plain_name(header).replace("_", "")


@lru_cache(maxsize=1)
def _meanings() -> dict[str, str]:
    meanings = {squeezed(name): name for name in (*RENAMED_COLUMNS, *_SPELLINGS)}
    for name, spellings in _SPELLINGS.items():
        meanings |= dict.fromkeys(map(squeezed, spellings.split()), name)
    for name, spellings in _AXIS_SPELLINGS.items():
        for axis in "mnk":
            for spelling in spellings.split():
                meanings[squeezed(spelling.replace("#", axis))] = name.replace("#", axis)
    return meanings


def our_name(header: Hashable) -> str | None:
    """The column of ours that a header may mean, if any."""
    return _meanings().get(squeezed(header))


def fitting_values(header: Hashable) -> str | None:
    """For a header with other uses, a pattern that one of its values must have to be ours."""
    word, name = squeezed(header), our_name(header) or ""
    if name == "gpu":
        return None if word == name else _CARD
    return _FITTING_VALUES.get(word) or _FITTING_VALUES.get(name)


def resembles_ours(header: Hashable) -> bool:
    """Whether it looks like a batch, type, count, card or tile, so that it might matter."""
    meaning = our_name(header)
    if meaning:
        return meaning not in ("name", "status", *MEASURED_COLUMNS, *COUNTER_COLUMNS)
    return _RESEMBLES.search(squeezed(header)) is not None


def time_unit(header: Hashable) -> str | None:
    """The unit of a column of times, "" if its header states none, and None for other columns."""
    match = _TIME.fullmatch(squeezed(header))
    if not match or (not match[1] and match[2] in ("", "s")) or plain_name(header) == "times":
        return None
    return next((unit for unit, words in TIME_UNITS.items() if match[2] in words), "")
