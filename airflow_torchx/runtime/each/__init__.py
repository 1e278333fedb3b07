"""``each``: one command that runs once for every item of a list. Only a sweep's processes import this on a node."""
