"""Choosing the device under test. No other layer imports the real torch_npu."""
