"""TestCase and the decorators that tests are written with."""
