"""Job arrays. Each element has a leader and a folder of its own, and is run like any other batch script."""
