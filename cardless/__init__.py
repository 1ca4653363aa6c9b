"""Runs the real torch_npu with no card and no CANN. CONTRIBUTING.md says how, and what such a run proves."""

NOTICE = "NO CARD WAS USED: the real torch_npu ran over a stand-in for Ascend's runtime, whose kernels run on the CPU"
LOG_VARIABLE = "CARDLESS_LOG"  # a file to which every process adds the kernels that it could not compute
