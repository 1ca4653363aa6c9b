"""All that reaches into the memory of torch or CPython through ctypes."""
