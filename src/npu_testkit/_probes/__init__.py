"""Probes: each turns one ordinary input into the variants that expose one kind of kernel fault."""
