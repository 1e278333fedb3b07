"""The command inside a shell template."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torchx.specs import Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher, Site, wrap_command
from airflow_torchx.launchers.shell import DIRECTIVE, inline_script, read_script, runnable
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.runtime.macros import FILES

log = logging.getLogger(__name__)

_FANS_OUT = re.compile(r"^\s*(?:exec\s+)?(srun|blaunch)\s", re.MULTILINE)
_READS_TWICE = re.compile(r"""(?:sh\s+(?:-\S+\s+)*-\w*c\s+"[^"]*|^\s*(?:eval|ssh)\s[^'\n]*)\{\{-?\s*command\b""", re.M)


@dataclass
class SlurmTemplate(Launcher):
    """Run a Jinja template of a shell script on every replica, on any scheduler. ``{{ command }}`` is the task's.

    :param template_path: The template's file. A relative path starts at the DAG file's folder.
    :param template_inline: Or its text, which Airflow does not render.
    :param template_vars: The template's other variables, which Airflow does render. ``{{ name | quote }}`` makes
        one shell word of a value.
    """

    template_fields: ClassVar[Sequence[str]] = ("nsys", "template_path", "template_vars")
    _spans_replicas: ClassVar[bool] = False

    template_path: str | Path | None = None
    template_inline: str | None = None
    template_vars: Mapping[str, Any] = field(default_factory=dict)

    def launch(self, role: Role, site: Site) -> Role:
        # A word that needs quoting travels in a variable. It stays text inside the template's own quotes.
        command = " ".join(
            word if shlex.quote(word) == word else f'"${{TORCHX_WORD_{number}?}}"'
            for number, word in enumerate([role.entrypoint, *role.args])
        )
        source = self._source(site.folder)
        if "TORCHX_WORD" in command and _READS_TWICE.search(source):
            raise InvalidJob(
                "SlurmTemplate's template has a second shell read {{ command }}, which would split and run the args; "
                "write bash -c '{{ command }}', in single quotes"
            )
        script = _render(source, command, self._read("template_vars", _variables) or {})
        if directive := DIRECTIVE.search(script):
            log.warning("The template's %s lines have no effect; use script= to have them honoured", directive[1])
        if fans_out := _FANS_OUT.search(script):
            log.warning("The template runs on every replica, and so does its %s; script= runs once", fans_out[1])
        site.files["template"] = script = runnable(script)
        # sh may drop exported functions such as `module`, and an image may have no bash.
        shell = "bash" if "bash" in script.partition("\n")[0] else "sh"
        return wrap_command([*site.shell("torchx_words.sh", shell), f"{FILES}/template"], role)

    def _source(self, folder: Path | None) -> str:
        path, inline = self._read("template_path", parsers.text), self._read("template_inline", parsers.text)
        if path and not inline:
            return read_script("SlurmTemplate.template_path", path, folder)
        if inline and not path:
            return inline_script(str(self.template_inline))
        raise InvalidJob(
            f"SlurmTemplate has {'both' if path else 'neither'} template_path {'and' if path else 'nor'} "
            "template_inline; give exactly one"
        )


def _variables(value: object) -> Mapping[str, Any]:
    variables = collection_parsers.mapping(value)
    if "command" in variables:
        raise ValueError("sets command, which is the task's entrypoint and args; choose another name")
    return variables


def _render(source: str, command: str, variables: Mapping[str, Any]) -> str:
    from jinja2 import StrictUndefined, TemplateError, TemplateSyntaxError, UndefinedError, meta
    from jinja2.sandbox import SandboxedEnvironment

    jinja = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    jinja.filters["quote"] = lambda value: shlex.quote(str(value))
    source = source.replace("${#", "${\0")  # Bash's ${#array[@]} would open a Jinja comment.
    try:
        if "command" not in meta.find_undeclared_variables(jinja.parse(source)):
            raise InvalidJob("SlurmTemplate's template never runs the task's command; put {{ command }} in it")
        return jinja.from_string(source).render({**variables, "command": command}).replace("${\0", "${#")
    except UndefinedError as error:
        raise InvalidJob(f"SlurmTemplate's template cannot be rendered: {error}; add it to template_vars") from None
    except TemplateSyntaxError as error:
        raise InvalidJob(f"SlurmTemplate's template is not valid Jinja, at line {error.lineno}: {error}") from None
    except (TemplateError, ArithmeticError, TypeError, ValueError) as error:
        raise InvalidJob(f"SlurmTemplate's template cannot be rendered: {error}") from None
