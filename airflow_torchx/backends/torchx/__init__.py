"""Any scheduler that is not one of ours: TorchX's own, or a site's plugin."""

from airflow_torchx.backends.torchx.client import TorchXClient
from airflow_torchx.backends.torchx.options import options_type, owner_of

__all__ = ["TorchXClient", "options_type", "owner_of"]
