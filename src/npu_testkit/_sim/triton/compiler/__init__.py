"""Asking Huawei's compiler whether a launch fits the chip."""
