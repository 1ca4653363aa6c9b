"""The pieces of the simulated `torch.npu`. Each lists in `__all__` what it contributes."""
