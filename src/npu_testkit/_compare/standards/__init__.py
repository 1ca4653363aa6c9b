"""The accuracy rules."""
