"""Opening an address of an input or an output, with the Airflow connection that it names."""

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.staging import Location, is_local
from airflow_torchx.staging.locations import open_with_fsspec, store_errors


def open_address(address: str) -> Location:
    if is_local(address):
        return open_with_fsspec(address)
    from airflow.sdk import ObjectStoragePath

    with store_errors(f"open {address}"):
        try:
            path = ObjectStoragePath(address)
            return Location(address, path.fs, path.path.rstrip("/"))
        except (ImportError, ValueError) as error:
            remedy = "check the address, and install its provider, such as apache-airflow-providers-amazon[s3fs]"
            raise InvalidJob(f"Airflow cannot open {address} ({error}); {remedy}") from None
