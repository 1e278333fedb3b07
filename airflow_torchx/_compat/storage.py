"""The text of an ``ObjectStoragePath``, which loses a last slash."""

from airflow.sdk import ObjectStoragePath


def address_of(path: ObjectStoragePath) -> str:
    """Return the address with its connection, and with the slash that marks a folder if its URL had one."""
    written = getattr(path.__wrapped__, "_raw_urlpaths", None) or [""]
    return str(path).rstrip("/") + "/" if str(written[-1]).endswith("/") else str(path)
