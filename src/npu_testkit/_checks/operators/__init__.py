"""Checking each operator that the device runs against the CPU."""
