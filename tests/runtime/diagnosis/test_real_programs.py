"""Real compilers, runtimes and launchers that fail in real jobs."""

import os
import pwd

import pytest

from tests.launchers.harness import run

ABORT = """#include <stdio.h>
#include <stdlib.h>
int main(void) { fputs("the grid has no cells\\n", stderr); abort(); }"""
JAVA = """class Fit { public static void main(String[] args) {
    try { Integer.parseInt("many"); } catch (Exception cause) { throw new IllegalStateException("no size", cause); }
} }"""
HYDRA = """import hydra
@hydra.main(version_base=None)
def main(cfg): hydra.utils.instantiate({"_target_": "models.Missing"})
main()"""
MPIRUN = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca plm isolated -n 1"
PROGRAMS = {
    "gcc": ("a.c", "int main(void) { return rows + other; }", "LC_ALL=C gcc a.c", "error: 'rows' undeclared"),
    "C": ("a.c", ABORT, "gcc a.c && exec ./a.out", "killed by SIGABRT: the grid has no cells"),
    "Java": ("Fit.java", JAVA, "java Fit.java", "no size (caused by java.lang.NumberFormatException: For input"),
    "Rust": ("a.rs", 'fn main() { panic!("no rows") }', "rustc a.rs && RUST_BACKTRACE=1 ./a", "no rows"),
    "Hydra": ("a.py", HYDRA, "python a.py", "Error locating target 'models.Missing'"),
    "Open MPI": ("a.c", ABORT, f"gcc a.c && {MPIRUN} ./a.out", "the grid has no cells"),
    "MPICH": ("a.c", ABORT, "gcc a.c && mpirun.mpich -n 2 ./a.out", "the grid has no cells"),
}


@pytest.mark.slow
@pytest.mark.mpi
@pytest.mark.languages
@pytest.mark.parametrize(("file", "source", "command", "words"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_cause_is_the_programs_own_error(tmp_path, file, source, command, words):
    (tmp_path / file).write_text(source)
    # Where rustc comes from rustup, it looks in the home that the tests have replaced.
    env = {"RUSTUP_HOME": os.environ.get("RUSTUP_HOME", f"{pwd.getpwuid(os.getuid()).pw_dir}/.rustup")}
    args = ["-c", f"ulimit -c 0; {command}"]
    error = run(expected="FAILED", entrypoint="bash", args=args, workdir=str(tmp_path), env=env)["error"]
    assert words in error["message"]
    assert error["kind"] == "application"


def test_a_scripts_faulty_gpu_is_that_of_the_host_where_its_step_ran(slurm):
    script = """#!/bin/bash
#SBATCH --nodes=2
other=$(scontrol show hostnames | tail -1)
srun -N1 -n1 -w $other sh -c "echo $other: CUDA error: uncorrectable ECC error encountered >&2; false"
"""
    error = run(slurm.connection, expected="FAILED", script=script)["error"]
    assert error["kind"] == "node_failure"
    assert error["message"] == f"exited with code 1: {error['host']}: CUDA error: uncorrectable ECC error encountered"
