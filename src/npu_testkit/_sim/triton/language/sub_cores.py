"""The vector cores of one AI core. A program with `tl.dot` runs on each of them, and `sub_vec_id` divides its work.

A program that asks for that id is run once for each. Its matrix product is then repeated, though a card does it once.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import triton.language as tl

from npu_testkit._sim import state
from npu_testkit._sim.triton import program
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import tensor_of

used: set[str] = set()
"""Which of "cube", "atomic" and "sub_vec_id" this launch has used."""


@provides("sub_vec_num")
def count() -> int:
    return state.chip.vector_cores // state.chip.cube_cores


@provides("sub_vec_id")
def current() -> tl.tensor:
    used.add("sub_vec_id")
    return tensor_of(np.int64(program.current.sub_core), tl.int64)


def run(body: Callable[[], object]) -> None:
    program.current.sub_core = 0
    body()
    if "sub_vec_id" in used:
        for program.current.sub_core in range(1, count()):
            body()


def finish_launch() -> None:
    if "sub_vec_id" in used and ("cube" not in used or "atomic" in used):
        raise program.not_modelled("`sub_vec_id` in a kernel without `tl.dot`, or with atomic operations")


def clear() -> None:
    used.clear()
