"""Comparing a model with its reference, module by module."""
