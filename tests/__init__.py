"""The test suite: it mirrors the package, and `labs` starts the real systems."""
