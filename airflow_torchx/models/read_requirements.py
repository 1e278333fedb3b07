"""Reads ``requirements``: a list of packages, or a requirements.txt, pyproject.toml or uv.lock on the worker."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, limits, parsers
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.paths import on_worker, read_text
from airflow_torchx.models.requirements import Requirements
from airflow_torchx.runtime.venvs.indexes import credentials_in, without_credentials

_KINDS = "a list of packages, or a requirements.txt, pyproject.toml or uv.lock"
#: The file that a list becomes.
_LIST = "torchx-requirements.txt"
_MAX_FILES, _MAX_BYTES = 100, 16 * limits.MIB

_FILE_NAME = re.compile(r"(?!-)(?!.*://).*\.(txt|in|toml|lock|ya?ml)|file://.*\.(txt|toml|lock)", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[ \t=]*[\"']?(.+?)[\"']?")
#: An absolute path is one on the cluster.
_ELSEWHERE = re.compile(r"[/~$]|[\w+]+://")
#: A line that may name a path: an option's value, what follows a package's name, or a line that is no package's name.
_PATH_IN_LINE = re.compile(
    r"(?:-[ef]|--editable|--find-links)[ \t=]*[\"']?(\S+)|[\w.\[\], -]+@\s*(\S+)"
    r"|(\.\S*|\w[^\s;=<>]*(?:/\S*|\.whl|\.tar\.gz|\.zip))(?:\s|;|$)"
)
_PATH_IN_TOML = re.compile(
    r"""\b(?:path|editable|directory|registry|url|find-links)\s*=\s*\[?\s*["'](?!\.["'])([^"']+)"""
)
_OTHER_FILES_IN_TOML = re.compile(r"""^\s*\[tool\.uv\.workspace\]|^\s*dynamic\s*=\s*\[[^\]]*["']dependencies""", re.M)


def with_requirements(job: JobSpec, value: object, folder: Path | None, field: str = "requirements") -> JobSpec:
    """Return the job with its requirements, and with their credentials among its secrets.

    :param folder: The DAG file's folder. A file is looked for in the workspace, and then here.
    """
    workspace = job.workspace.folder if job.workspace else None
    entries = _entries(value, field)
    places = [*filter(None, [workspace]), folder or Path.cwd()]
    if field != "requirements":  # Ray's cfg key has always meant the file beside the DAG.
        places.reverse()
    main, texts = _read(entries, places, field)
    local = next(_local_paths(main, texts), None)
    if local and not (workspace and all(path.is_relative_to(os.path.abspath(workspace)) for path in texts)):
        remedy = "put both in the workspace, or write a path on the cluster, which starts with /"
        raise InvalidJob(f"{field} needs {without_credentials(local)!r}, which is not sent to the cluster; {remedy}")
    # uv's messages name these files, so they keep their own names.
    top = os.path.abspath(workspace) if local and workspace else os.path.commonpath([path.parent for path in texts])
    files = {path.relative_to(top).as_posix(): text for path, text in texts.items()}
    file = main.relative_to(top).as_posix()
    env = {**job.app.roles[0].env, **job.secret_env}
    digest = _digest(file, files, job.workspace.digest if local and job.workspace else None, env)
    secrets = [secret for text in files.values() for secret in credentials_in(text)]
    return replace(job, requirements=Requirements(digest, file, files, bool(local)), secrets=(*job.secrets, *secrets))


def _entries(value: object, field: str) -> list[str]:
    items = sorted(value, key=str) if isinstance(value, set | frozenset) else collection_parsers.sequence(value)
    items = [value] if items is None else items
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InvalidJob(f"{field} holds {parsers.kind_of(item)}; give {_KINDS}")
    return [line.strip() for item in items for line in os.fsdecode(item).splitlines() if line.strip()]


def _read(entries: list[str], places: list[Path], field: str) -> tuple[Path, dict[Path, str]]:
    """Return the file to install, and the text of that file and of those that it needs."""
    named = {entry: _find(entry, places, field) for entry in entries if _FILE_NAME.fullmatch(_uncommented(entry))}
    for entry, path in named.items():
        if path.name in ("uv.lock", "pyproject.toml") and len(entries) == 1:
            beside = [path.with_name("pyproject.toml"), *filter(Path.is_file, [path.with_name("uv.toml")])]
            return path, {each: _text(each, field) for each in (path, *beside)}
        if path.suffix.lower() not in (".txt", ".in"):
            raise InvalidJob(f"{field} names {entry!r}, which cannot be installed; give either {_KINDS}")
    if len(entries) == len(named) == 1:
        main = named[entries[0]]
        texts = {main: _text(main, field)}
    else:
        main = Path(os.path.abspath(places[0] / _LIST))
        lines = (f"-r {os.path.relpath(named[each], main.parent)}" if each in named else each for each in entries)
        texts = {main: "\n".join(lines) + "\n"}
    waiting = [main]
    for path in waiting:
        for found in filter(None, map(_INCLUDE.fullmatch, _lines(texts[path]))):
            if _ELSEWHERE.match(found[1]):
                continue
            included = Path(os.path.normpath(path.parent / found[1]))
            if included not in texts:
                texts[included] = _text(included, field)
                waiting.append(included)
        if len(texts) > _MAX_FILES:
            raise InvalidJob(f"{field} includes more than {_MAX_FILES} files; join them")
    return main, texts


def _find(entry: str, places: list[Path], field: str) -> Path:
    paths = [Path(os.path.abspath(on_worker(_uncommented(entry), place))) for place in places]
    if found := next(filter(os.path.isfile, paths), None):
        return found
    raise InvalidJob(
        f"{field}={entry!r} cannot be read, as there is no {' or '.join(dict.fromkeys(map(str, paths)))}; "
        "name a file in the workspace or beside the DAG, or list the packages"
    )


def _text(path: Path, field: str) -> str:
    if not os.path.isfile(path):
        raise InvalidJob(f"{field} needs the file {path}, which does not exist; put it there")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InvalidJob(f"{field} needs {path}, which is over {limits.size_text(_MAX_BYTES)}; give {_KINDS}")
        return read_text(path)
    except OSError as error:
        raise InvalidJob(f"{field} needs {path}, which cannot be read ({error}); make it readable") from None


def _uncommented(line: str) -> str:
    return _COMMENT.sub("", line).strip()


def _lines(text: str) -> list[str]:
    return list(filter(None, map(_uncommented, text.replace("\\\n", "").splitlines())))


def _local_paths(main: Path, texts: Mapping[Path, str]) -> Iterator[str]:
    """Yield what the requirements take from the folders around them."""
    for path, text in texts.items():
        if main.suffix in (".toml", ".lock"):
            ours = _uv_tables(text) if path.name == "pyproject.toml" else text
            paths = _PATH_IN_TOML.findall(ours)
            if main.suffix == ".toml" and _OTHER_FILES_IN_TOML.search(text):
                paths.append("the rest of its project")
        else:
            found = filter(None, map(_PATH_IN_LINE.match, _lines(text)))
            paths = [each[1] or each[2] or each[3] for each in found]
        yield from (each for each in paths if not _ELSEWHERE.match(each))


def _uv_tables(project: str) -> str:
    """Return those tables of a pyproject.toml that are uv's."""
    return "".join(table for table in re.split(r"(?m)^(?=\s*\[)", project) if re.match(r"\s*\[+tool\.uv\b", table))


def _digest(file: str, files: Mapping[str, str], workspace: str | None, env: Mapping[str, str]) -> str:
    """Name the requirements by all that decides what is installed. Comments and credentials do not."""
    content = {name: _lines(without_credentials(text)) for name, text in files.items()}
    expanded = re.findall(r"\$\{(\w+)\}", json.dumps(content))
    settings = {
        name: without_credentials(value)
        for name, value in env.items()
        if name in expanded or (name.startswith(("UV_", "PIP_")) and not name.endswith(("_USERNAME", "_PASSWORD")))
    }
    parts = [content.pop(file), content, workspace and [workspace, file], settings]
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]
