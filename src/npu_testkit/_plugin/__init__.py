"""The pytest plugin. Imports torch only once a run asks for it."""
