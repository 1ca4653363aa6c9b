"""Ascend storage formats as pure functions."""
