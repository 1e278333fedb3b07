"""The site's package indexes. uv reads its own settings, and is told pip's where it has none."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
import sys
from collections.abc import Mapping

_UV_DEFAULT = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_UV_INDEXES = (*_UV_DEFAULT, "UV_INDEX", "UV_EXTRA_INDEX_URL")
_DEFAULT_INDEX = re.compile(
    r"""^\s*(-i|--index-url|index-url\s*=|no-index\s*=\s*true)|^[^#\n]*\bdefault\s*=\s*true""", re.M
)
_ANY_INDEX = re.compile(r"^\s*(\[\[index\]\]|(extra-)?index(-url)?\s*=)", re.M)
_PORTABLE_PIP = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout")
_PORTABLE_VARIABLE = re.compile(r"UV_\w*INDEX\w*|UV_INSECURE_HOST|(https?|all|no)_proxy", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/\"']+@")


def without_credentials(text: str) -> str:
    return _USER_AND_PASSWORD.sub("***@", text)


def credentials_in(text: str) -> list[str]:
    """Return the password of each URL, or its user if that is alone, and long enough to be a token."""
    pairs = (found[:-1].partition(":") for found in _USER_AND_PASSWORD.findall(text))
    secrets = (password or (user if len(user) >= 16 else "") for user, _, password in pairs)
    return [secret for secret in secrets if secret and not secret.startswith("${")]


def pip_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return what ``pip install`` would be told by its files and variables."""
    parser = configparser.RawConfigParser(strict=False)
    named = env.get("PIP_CONFIG_FILE")
    system = [*(f"{folder}/pip/pip.conf" for folder in _system_folders(env)), "/etc/pip.conf"]
    user = [os.path.expanduser("~/.pip/pip.conf"), f"{_user_folder(env)}/pip/pip.conf"]
    files = [*system, *([] if named and os.path.exists(named) else user), f"{sys.prefix}/pip.conf", named or ""]
    try:
        parser.read([] if named == os.devnull else files, encoding="utf-8-sig")
    except (configparser.Error, ValueError) as error:  # Its message quotes the line, which may hold a password.
        raise ValueError(f"{getattr(error, 'source', 'a pip.conf')} cannot be read; correct it") from None
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in env.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-").lstrip("-"): value for name, value in pairs if value}


def uv_settings(env: Mapping[str, str]) -> str:
    """Return the text of the site's and the user's ``uv.toml``."""
    files = [f"{folder}/uv/uv.toml" for folder in (_user_folder(env), *_system_folders(env), "/etc")]
    texts = []
    for path in [env["UV_CONFIG_FILE"]] if env.get("UV_CONFIG_FILE") else [] if env.get("UV_NO_CONFIG") else files:
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            texts.append(file.read())
    return "\n".join(texts)


def variables_for_uv(env: Mapping[str, str], pip: Mapping[str, str], uv_toml: str, requirements: str) -> dict[str, str]:
    """Return ``env`` with pip's settings added under uv's names. uv's own win, and so does the requirements' index."""
    # uv ignores these two of pip's options in a requirements.txt.
    trusted = re.findall(r"^\s*--trusted-host[ =]+(\S+)", requirements, re.M)
    prereleases = re.search(r"^\s*--pre\s*(#|$)", requirements, re.M)
    added = {
        "UV_PRERELEASE": "allow" if prereleases else "",
        "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
        "UV_INSECURE_HOST": " ".join([*pip.get("trusted-host", "").split(), *trusted]),
        "UV_HTTP_TIMEOUT": pip.get("timeout", pip.get("default-timeout", "")).partition(".")[0],
        "UV_CONSTRAINT": " ".join(pip.get("constraint", "").split()),
        "SSL_CERT_FILE": pip.get("cert", env.get("REQUESTS_CA_BUNDLE", "")),
        "SSL_CLIENT_CERT": pip.get("client-cert", ""),
        "ALL_PROXY": pip.get("proxy", ""),
    }
    if not (any(map(env.get, _UV_INDEXES)) or _ANY_INDEX.search(uv_toml)):
        added["UV_INDEX_URL"] = "" if _DEFAULT_INDEX.search(requirements) else pip.get("index-url", "")
        added["UV_EXTRA_INDEX_URL"] = " ".join(pip.get("extra-index-url", "").split())
        if added["UV_EXTRA_INDEX_URL"] or re.search(r"^\s*--extra-index-url", requirements, re.M):
            # Whoever wrote that option for pip expects the best version of any index, and not the first index's.
            added["UV_INDEX_STRATEGY"] = "" if "index-strategy" in uv_toml else "unsafe-best-match"
    return {**{name: value for name, value in added.items() if value}, **env}


def for_container(env: Mapping[str, str]) -> dict[str, str]:
    """Return the host's index settings as variables, without those that name its files."""
    pip = pip_settings(env)
    named = {f"PIP_{name.upper().replace('-', '_')}": pip[name] for name in _PORTABLE_PIP if name in pip}
    return {**named, **{name: value for name, value in env.items() if _PORTABLE_VARIABLE.fullmatch(name)}}


def forbids_indexes(pip: Mapping[str, str]) -> bool:
    return pip.get("no-index", "").lower() in ("1", "true", "yes", "on")


def has_mirror(env: Mapping[str, str], uv_toml: str) -> bool:
    """Return whether the site has put another index in the place of PyPI."""
    return any(map(env.get, _UV_DEFAULT)) or bool(_DEFAULT_INDEX.search(uv_toml))


def _system_folders(env: Mapping[str, str]) -> list[str]:
    return (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")


def _user_folder(env: Mapping[str, str]) -> str:
    return env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
