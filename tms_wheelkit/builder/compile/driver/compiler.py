"""Start the real compiler, and tell the launchers that it calls in turn what started them."""

import os
import subprocess
from typing import NamedTuple, NoReturn

from .arguments import GCC, Command

# Set for all that a compiler starts, to a value of `Parent`.
PARENT = "WHEELKIT_PARENT"
# The folder in which the parts of a compile that is to be cached note what they read.
NOTES = "WHEELKIT_NOTES"


class Parent:
    GCC = "gcc"
    NVCC = "nvcc"
    NVCC_ANSWERS = "nvcc-answers"  # a question, such as -E or --dryrun
    NVCC_LISTS_INPUTS = "nvcc-lists-inputs"  # for the cache's key


class Compiler(NamedTuple):
    program: str
    name: str  # the launcher's path. Compilers print this as their name, and find their parts by it.
    first_flags: list[str]  # before the project's, and no part of a key
    environment: dict[str, str]

    def with_variables(self, variables: dict[str, str]) -> "Compiler":
        return self._replace(environment=self.environment | variables)

    def replace_process(self, command: Command) -> NoReturn:
        os.execve(self.program, self._words(command), self._variables(command))

    def run(
        self, command: Command, *, keeps_stdout: bool = True, stdin: bytes | None = None
    ) -> "subprocess.CompletedProcess[bytes]":
        return subprocess.run(
            self._words(command),
            executable=self.program,
            env=self._variables(command),
            input=stdin,
            stdout=subprocess.PIPE if keeps_stdout else None,
            stderr=subprocess.PIPE,
            close_fds=False,  # make's job server, and inputs such as /dev/fd/3
        )

    def _words(self, command: Command) -> list[str]:
        return [self.name, *self.first_flags, *command.to_run()]

    def _variables(self, command: Command) -> dict[str, str]:
        return self.environment | {PARENT: Parent.GCC} if command.syntax is GCC else self.environment


def exit_status(done: "subprocess.CompletedProcess[bytes]") -> int:
    """Return the status as a shell gives it."""
    return done.returncode if done.returncode >= 0 else 128 - done.returncode
