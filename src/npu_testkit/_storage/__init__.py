"""Nested values in safetensors files, which load without running code."""
