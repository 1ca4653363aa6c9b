"""The functions of Triton's language that Huawei added or changed, or that Triton's interpreter gets wrong."""

# Importing each fills the registry.
from npu_testkit._sim.triton.language import accesses, blocks, control, maths, reductions, sub_cores  # noqa: F401
