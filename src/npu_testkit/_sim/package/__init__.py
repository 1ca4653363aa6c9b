"""The modules of the simulated torch_npu outside `torch_npu.npu`."""
