"""torch_npu's own environment variables, and the values that it refuses. It reads each once, and so does this."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping

from npu_testkit._base import chips
from npu_testkit._base.errors import DeviceError

_ALLOCATOR_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ANY = 2**63
_Rule = tuple[Callable[[str], bool], str]

task_queue_level = 1
has_jit_compiler = True
allocator: dict[str, str] = {}
"""The allocator's settings, by key."""


def number(variable: str, default: int = 0) -> int:
    """Read a variable as torch_npu's native code does: its leading digits, and 0 if it has none."""
    if variable not in os.environ:
        return default
    digits = re.match(r"\s*[+-]?[0-9]+", os.environ[variable])
    return int(digits[0]) if digits else 0


def _refusal(variable: str, advice: str) -> DeviceError:
    return DeviceError(f"torch_npu refuses {variable}={os.environ[variable]!r}: {advice}")


def _span(valid: range) -> str:
    return f"a whole number from {valid[0]}" + (f" to {valid[-1]}" if valid.stop < _ANY else " up")


def _check_numbers(variables: Mapping[str, range]) -> None:
    for variable, valid in variables.items():
        if number(variable, valid[0]) not in valid:
            raise _refusal(variable, f"give {_span(valid)}")


def _whole(least: int, most: int = _ANY) -> _Rule:
    valid = range(least, most + 1)
    return lambda text: int(text) in valid, _span(valid)


def _are_divisions(text: str) -> bool:
    counts = [int(entry.rpartition(":")[2]) for entry in text.strip("[]").split(",")]
    return all(count & (count - 1) == 0 for count in counts)


def _allocator_rules(segment_mb: int) -> dict[str, _Rule]:
    switches = """expandable_segments multi_stream_lazy_reclaim pin_memory_expandable_segments pinned_mem_register
        pinned_use_background_threads release_lock_on_npumalloc throw_on_npumalloc_oom"""
    pinned_sizes = "pinned_max_cached_size_mb", "pinned_max_round_threshold_mb", "pinned_reserve_segment_size_mb"
    return {
        **dict.fromkeys(switches.split(), (lambda text: text in ("True", "False"), "True or False")),
        **dict.fromkeys(pinned_sizes, _whole(0)),
        **dict.fromkeys(("max_split_size_mb", "max_non_split_rounding_mb"), _whole(segment_mb)),
        "base_addr_aligned_kb": _whole(0, 16),
        "garbage_collection_threshold": (lambda text: 0 < float(text) < 1, "above 0 and below 1"),
        "large_segment_size_mb": _whole(11),
        "page_size": (lambda text: text == "1g", "1g"),
        "per_process_memory_fraction": (lambda text: 0 <= float(text) <= 1, "from 0 to 1"),
        "roundup_power2_divisions": (_are_divisions, "a power of two"),
        "segment_size_mb": _whole(20, 512),
    }


def _allocator_settings() -> dict[str, str]:
    variables = [variable for variable in _ALLOCATOR_VARIABLES if variable in os.environ]
    if not variables:
        return {}
    if len(variables) > 1:
        raise _refusal(variables[0], f"{variables[1]} is set too, and only one of them may be")
    entries = re.findall(r"(?:\[.*?\]|[^,])+", "".join(os.environ[variables[0]].split()))
    given = dict(entry.partition(":")[::2] for entry in entries)
    segment = given.get("large_segment_size_mb", "")
    rules = _allocator_rules(int(segment) if segment.isdecimal() else 20)
    for key, text in given.items():
        if key not in rules:
            raise _refusal(variables[0], f"it has no setting {key!r}; valid ones are {', '.join(sorted(rules))}")
        try:
            is_valid = rules[key][0](text)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise _refusal(variables[0], f"{key} must be {rules[key][1]}")
    clashing = sorted(given.keys() & {"max_split_size_mb", "garbage_collection_threshold"})
    if clashing and given.get("expandable_segments") == "True":
        raise _refusal(variables[0], f"expandable_segments cannot be used with {clashing[0]}")
    return given


def read(chip: chips.Chip) -> None:
    """Raise for a value with which no program runs on a card, and note the others."""
    global allocator, has_jit_compiler, task_queue_level
    is_blocking = number("ASCEND_LAUNCH_BLOCKING") != 0  # this turns the queue off, whatever its level
    _check_numbers({"ASCEND_GLOBAL_LOG_LEVEL": range(5), "ACL_DEVICE_SYNC_TIMEOUT": range(1, _ANY)})
    if not is_blocking:
        _check_numbers({"TASK_QUEUE_ENABLE": range(3)})
    words = {"TORCH_TRANSFER_TO_NPU": "01"} | ({} if "NPU_ASD_CONFIG" in os.environ else {"NPU_ASD_ENABLE": "0123"})
    for variable, valid in words.items():
        if os.environ.get(variable, "0") not in list(valid):
            raise _refusal(variable, f"valid values are {', '.join(valid)}")
    if chip.family.label in ("910B", "910_93") and not (
        number("INF_NAN_MODE_ENABLE", 1) or number("INF_NAN_MODE_FORCE_DISABLE")
    ):
        raise _refusal("INF_NAN_MODE_ENABLE", f"to make {chip.name} saturate, set INF_NAN_MODE_FORCE_DISABLE=1")
    allocator = _allocator_settings()
    has_jit_compiler = number("ACL_OP_INIT_MODE") != 2
    task_queue_level = 0 if is_blocking else number("TASK_QUEUE_ENABLE", 1)


def check_for_hccl() -> None:
    """Raise for a value with which no collective runs."""
    variables = {"HCCL_BUFFSIZE": range(1, _ANY), "MULTI_STREAM_MEMORY_REUSE": range(4)}
    for older, valid in (("HCCL_ASYNC_ERROR_HANDLING", range(4)), ("HCCL_DESYNC_DEBUG", range(2))):
        variables[f"TORCH_{older}" if f"TORCH_{older}" in os.environ else older] = valid
    _check_numbers(variables)
