"""Comparing optimizer steps, and the loss curves that they give."""
