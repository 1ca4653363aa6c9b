"""Describing the errors of a pair that failed."""
