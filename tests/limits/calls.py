import torch

import npu_testkit as nt
from npu_testkit._sim.limits.reporting import collect_findings


def on(*shape, dtype=torch.float16):
    return (torch.rand(shape) + 1).to(dtype).npu()


def nz(*shape):
    return nt.formats.cast(on(*shape), "FRACTAL_NZ")


def findings_of(call):
    with collect_findings() as found:
        call()
    return found
