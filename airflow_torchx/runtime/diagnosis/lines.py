"""A program's output as lines, without the prefixes that launchers add, and what sort of line each is."""

from __future__ import annotations

import re
from typing import NamedTuple

HEADER = "Traceback (most recent call last)"
#: Longer lines lose their middle, which bounds the time of every search.
_LONGEST = 4000
_MOST_PREFIXES = 8

# The labels of srun, mpirun, Ray and torchrun's --tee, and the mark on the traceback that a rank dies of.
_PREFIX = re.compile(
    r"(?: *(?P<task>\d+): (?=.)|\[\d+,\d+\]<std...>: ?)?(?:\(\w+ pid=\d+[^)]*\) )?(?:\[default\d+\]: ?)?"
    r"(?:\[rank(?P<rank>\d+)\]: ?)*(?:  \| )?"
)
# What a logger puts before every line of a traceback: it holds a time or a number.
_LOGGER_PREFIX = re.compile(rf"([^\d]{{0,100}}\d.{{0,200}}?)(?:\[rank\d+\]: ?)*{re.escape(HEADER)}:$")
# Open MPI explains an exit between two such rules. So does MPICH, in lines that start with an equals sign.
_RULE = re.compile(r"-{70,80}$")
_ABOUT_AN_EXIT = re.compile(r"Primary job|(mpirun|mpiexec|orterun|prterun)\S* (detected|noticed|has exited)|MPI_ABORT")

LAUNCHER_LOG = re.compile(r"[IWE]\d{4} [\d:.]+ |\[[\d :,-]+\] \[[A-Z]+\] |\*{10}|Setting OMP_NUM_THREADS")

_STACK = (
    r"(?i:(stack ?|back)trace( for this error)?:|traceback:)",
    r"\s+at \S|\s+\.\.\. \d+ (more|common)|\s+Suppressed: ",  # Java and Node.js.
    r"\s+File \"|(Current t|T)hread 0x|Extension modules: |[│╭╰]",  # Python's faulthandler, and rich.
    r"\s*(frame )?#\d+:? |Exception raised from |Error termination|\s*\S+\(.*\) ?\[0x[0-9a-f]+\]$",  # Native code.
    r"\s+\[\d+\] |\s+@ |in expression starting at ",  # Julia.
    r"goroutine \d+ |\t/|\[signal SIG",  # Go.
    r"Calls: |\s+from \S+:\d",  # R and Ruby.
    r"\[[\w.-]+:\d+\] (\[ ?\d+\]|\*\*\*|Signal code|Failing at|Associated)",  # Open MPI.
    r"\s*\d* +\| |\s*\^|\s*--> |In file included from ",  # The source that a compiler quotes.
    r"\S+: In (function|member|instantiation)|\S+:\d+(:\d+)?: note: ",
)
_ADVICE = (
    r"\[ERROR\] *($|To see |Re-run |For more |\[Help |-> )",  # Maven.
    r"\s*(?i:note|hint|help|usage|tip):|(Try|See|Please|Use|Run|Set|Search for|Did you|Compile with|Consider) ",
    r"(For (debugging|more|simplicity|further|help)|To (enable|see|append)|If you|You (can|may)) ",
    r"CUDA kernel errors might be|.*(Received a dump signal|To avoid data inconsistency)",  # PyTorch.
    r"\s*(full_key|object_type|reference_type)[:=]|Error executing job with overrides",  # Hydra.
    r"During handling of the above|The above exception was|In addition: ",
)
_FOOTER = (
    r"(srun|slurmstepd[\w.-]*|\[[\dT:.-]+\] error): (?!.*(oom[-_]kill|Out Of Memory|memory limit|execve|Unable to))",
    r".*(failed \(exitcode: |closing signal SIG|exits with return code|Killing subprocess)",  # torchrun, DeepSpeed.
    r"=   |YOUR APPLICATION TERMINATED|This typically refers to|.*application called MPI_Abort",  # MPICH.
    r".* more process(es)? ha\w+ sent help",  # Open MPI.
    r"g?make(\[\d+\])?: (\*\*\* (\[|Waiting)|Leaving|Entering)|ninja: build stopped|compilation terminated|collect2: ",
    r"\d+ (errors?|warnings?)( generated| detected|$)|error: (aborting due to|could not compile)",
    r"Execution halted|exit status \d+|terminate called (without|recursively)|Node\.js v|wandb: (?!ERROR)",
    r"\++ |(real|user|sys)\s+\d|=+ .* =+$|\W*$",  # A shell's trace and its timing, and rules.
)
_NOISE = re.compile("|".join((*_STACK, *_ADVICE, *_FOOTER)))
_LOW_LEVEL = re.compile(
    r"(?!.*(NCCL WARN|CUDA initialization: ))"
    r".{0,160}?(\b(WARN(ING)?|INFO|DEBUG)\b|Warning: |\b[Ww]arning( messages?)?:|: [IW] \w+/)"
    r"|\[?[IW]\d+[ \]]|\[[IW] |\s+warnings\.warn"
)
_ERROR_LEVEL = re.compile(r".{0,80}?(\b(ERROR|FATAL|CRITICAL)\b|(Error|Exception|error): )")
_PROGRESS = re.compile(
    r"(?i)\b(step|iter(ation)?|epoch|episode|batch|loss)\W{1,3}\d|\b(retrying|will retry|trying again|falling back)\b"
    r"|NCCL INFO (Connected all|.*Init COMPLETE|NET/Socket : Using)"
)
_BAR = re.compile(r"\d%\||(it/s|s/it)[,\]]")


class Line(NamedTuple):
    text: str
    #: Its prefix, which tells apart the processes that write to one stream.
    source: str = ""
    rank: str | None = None
    #: The task's number under ``srun --label``.
    task: int | None = None

    @property
    def is_noise(self) -> bool:
        """Whether it cannot be the error: it is a frame of a stack, advice, a launcher's footer, a warning or a bar."""
        if _NOISE.match(self.text) or _BAR.search(self.text[-100:]):
            return True
        level, error = _LOW_LEVEL.match(self.text), _ERROR_LEVEL.match(self.text)
        return bool(level and not (error and error.end() < level.end()))

    @property
    def shows_progress(self) -> bool:
        """Whether it reports work or a retry. A progress bar does not, as it is drawn once more at exit."""
        text = self.text
        return bool(_PROGRESS.search(text)) and not (_BAR.search(text) or _NOISE.match(text) or text[0].isspace())


def split(output: str) -> list[Line]:
    """Return the lines of a stream. Those in which mpirun explains an exit are left empty."""
    raw = [shortened(line, _LONGEST) for line in output.splitlines()]
    logger = _logger_prefix(raw)
    lines = [_without_prefix(line, logger) for line in raw]
    rules = [number for number, line in enumerate(lines) if _RULE.match(line.text)]
    for start, end in zip(rules, rules[1:]):
        if _ABOUT_AN_EXIT.match(lines[start + 1].text):
            lines[start:end] = [Line("")] * (end - start)
    return lines


def shortened(text: str, length: int) -> str:
    """Cut the middle out of a text that is too long."""
    half = length // 2 - 3
    return text if len(text) <= length else f"{text[:half]} ... {text[-half:]}"


def _logger_prefix(raw: list[str]) -> re.Pattern[str]:
    """Return a pattern for what stands before the headers of the tracebacks, with any numbers in it."""
    headers = (_LOGGER_PREFIX.match(_PREFIX.sub("", line, count=1)) for line in reversed(raw) if HEADER in line)
    forms = dict.fromkeys(r"\d+".join(map(re.escape, re.split(r"\d+", each[1]))) for each in headers if each)
    return re.compile("|".join([*list(forms)[:_MOST_PREFIXES], ""]))


def _without_prefix(raw: str, logger: re.Pattern[str]) -> Line:
    outer = _PREFIX.match(raw)
    added = outer and logger.match(raw, outer.end())
    inner = _PREFIX.match(raw, added.end()) if added and added[0] else None
    marks = [match for match in (outer, inner) if match]
    return Line(
        text=raw[marks[-1].end() :],
        source="".join(match[0].strip(" |") for match in marks),
        rank=marks[-1]["rank"] or marks[0]["rank"],
        task=int(marks[0]["task"][:9]) if marks[0]["task"] else None,
    )
