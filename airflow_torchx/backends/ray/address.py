"""Reads the URL, headers and TLS settings of a Ray dashboard from a connection."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from os.path import expanduser

import httpx

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.cluster import Endpoint

_DEFAULT_PORT = 8265
_EXAMPLE = "write the dashboard's URL, such as http://ray-head:8265"
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Address:
    url: httpx.URL
    headers: dict[str, str] = field(repr=False)
    verify: ssl.SSLContext | bool


def address_of(endpoint: Endpoint, dashboard_address: str | None) -> Address:
    """Return the dashboard's address, or raise an ``InvalidJob`` that quotes no credential."""
    own = _url("the connection's host", endpoint.host, endpoint.schema, endpoint.port) if endpoint.host else None
    url = _url('cfg["dashboard_address"]', dashboard_address) if dashboard_address else own
    if url is None:
        raise InvalidJob(f'Ray needs the connection\'s host or cfg["dashboard_address"]; {_EXAMPLE}')
    # A connection's credentials are for its own host, whatever a task's cfg says.
    ours = own is None or (own.scheme, own.netloc) == (url.scheme, url.netloc)
    return Address(url, _headers(endpoint) if ours else {}, url.scheme == "https" and _verify(endpoint.extra))


def _url(what: str, text: str, scheme: str | None = None, port: int | None = None) -> httpx.URL:
    if re.search("[@?]", text):
        raise InvalidJob(f"{what} holds a login or a query; put the token in the password, and the rest in headers")
    text = text.strip().partition("#")[0]  # As copied from a browser, it ends in #/overview.
    bare = "://" not in text
    try:
        url = httpx.URL(f"{scheme if scheme == 'https' else 'http'}://{text}" if bare else text)
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidJob(f"{what}={text!r} is not a URL ({error}); {_EXAMPLE}") from None
    names_port_80 = text.partition("/")[0].endswith(":80")  # httpx drops a scheme's own port.
    port = url.port or port or (_DEFAULT_PORT if bare and url.scheme == "http" and not names_port_80 else None)
    if url.scheme not in ("http", "https") or not url.host or "%" in url.host or (port or 0) > 65535:
        raise InvalidJob(f"{what}={text!r} is not an http or https URL; {_EXAMPLE}")
    return url.copy_with(port=port)


def _headers(endpoint: Endpoint) -> dict[str, str]:
    extra = parsers.parse('extra["headers"]', endpoint.extra.get("headers"), collection_parsers.mapping, secret=True)
    token = {"Authorization": f"Bearer {endpoint.password.strip()}"} if endpoint.password else {}
    headers = {**token, **{str(name): str(value).strip() for name, value in extra.items()}}
    if not all(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value) for name, value in headers.items()):
        raise InvalidJob("the connection's token or one of its headers cannot be sent; keep each to one line of ASCII")
    return headers


def _verify(extra: Mapping[str, object]) -> ssl.SSLContext | bool:
    authority = str(extra.get("ca_cert") or "")
    if not authority:
        return parsers.parse('extra["verify"]', extra.get("verify", True), parsers.boolean)
    try:
        if "-----BEGIN" in authority:
            return ssl.create_default_context(cadata=authority)
        return ssl.create_default_context(cafile=expanduser(authority))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidJob(f"the connection's ca_cert cannot be read ({error}); give a PEM file or its text") from None
