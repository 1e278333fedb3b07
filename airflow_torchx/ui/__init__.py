"""The "TorchX" tab of a task instance, and the report: a plugin of the API server, and its pages in ``static/``."""
