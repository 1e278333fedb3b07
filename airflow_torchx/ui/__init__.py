"""The "TorchX" tab of a task instance: a plugin of the API server, and its page in ``static/``."""
