"""Access to Airflow's secrets masker and its Fernet key. The Task SDK exports neither."""

import re

from airflow.sdk._shared.secrets_masker import _secrets_masker
from airflow.sdk.crypto import get_fernet


def shortest_masked() -> int:
    """Return the length below which Airflow masks no value."""
    return _secrets_masker().min_length_to_mask


def is_sensitive_name(name: str) -> bool:
    """Return whether a variable of this name holds a secret."""
    masker = _secrets_masker()
    # Airflow matches any part of a name. Redacting TOKENIZER_PATH or MAX_TOKENS would spoil logs and results.
    words = "|".join(map(re.escape, masker.sensitive_variables_fields))
    return bool(masker.should_hide_value_for_key(name) and re.search(f"(?:{words})(?![a-z])", name.lower()))


def masked_parts(text: str) -> list[str]:
    """Return the parts of a text that Airflow would mask in a log."""
    pattern = _secrets_masker().replacer
    return [match[0] for match in pattern.finditer(text)] if pattern else []


def encrypt(text: str) -> str | None:
    """Encrypt a text with ``[core] fernet_key``. Return None if this process has no key."""
    fernet = get_fernet()
    return fernet.encrypt(text.encode()).decode() if fernet.is_encrypted else None


def decrypt(token: str) -> str:
    return get_fernet().decrypt(token).decode()
