"""The two functions of CANN's `tbe.common.platform` by which kernel libraries size their blocks."""

from __future__ import annotations

from npu_testkit._sim import state
from npu_testkit._sim.operators.support import not_modelled

__all__ = ["get_soc_spec", "set_current_compile_soc_info"]

_BUFFER_KIB = {"910B": 192, "910_93": 192, "950": 256}  # as triton-ascend's tuner has them


def set_current_compile_soc_info(soc_version: str, core_type: str = "AiCore", *_: object, **__: object) -> str:
    if soc_version != state.chip.name:
        raise not_modelled(f"compiling for {soc_version!r}, which is not the simulated {state.chip.name}")
    return "success"


def get_soc_spec(key: str) -> int | str:
    known: dict[str, int | str] = {"FULL_SOC_VERSION": state.chip.name, "CORE_NUM": state.chip.cube_cores}
    if size := _BUFFER_KIB.get(state.chip.family.label):
        known["UB_SIZE"] = size * 1024
    if key not in known:
        raise not_modelled(f"get_soc_spec({key!r}) on the {state.chip.name}")
    return known[key]
