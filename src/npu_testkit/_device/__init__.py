"""Choosing the device under test. The only importer of the real torch_npu."""
