"""The HTML page, drawn from plain data."""
