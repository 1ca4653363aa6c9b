"""A failure as a folder that someone without this library can run."""
