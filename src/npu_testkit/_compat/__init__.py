"""The names of torch_npu, and the import hook that serves them."""
