"""A model's run, kept in a folder, as the reference of a later run on another machine."""
