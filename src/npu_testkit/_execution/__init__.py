"""Copying a call to one side, running it, and recording what happened as plain data."""
