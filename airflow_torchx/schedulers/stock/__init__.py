"""Any scheduler that is not one of ours: TorchX's own, or a site's plugin."""

from airflow_torchx.schedulers.stock.backend import StockBackend
from airflow_torchx.schedulers.stock.options import options_type, owner_of

__all__ = ["StockBackend", "options_type", "owner_of"]
