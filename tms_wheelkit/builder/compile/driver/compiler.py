"""Run the real compiler, with variables that tell a nested call of the driver who started it."""

import os
import select
from typing import NamedTuple, NoReturn

from .arguments import GCC, Command

# Set to a value of `Parent` for every program that a compiler starts.
PARENT_VARIABLE = "WHEELKIT_PARENT"
# The notes directory of a compile that may be cached. Each step of the compile lists the files it read there.
NOTES_VARIABLE = "WHEELKIT_NOTES"
_STDIN, _STDOUT, _STDERR = 0, 1, 2


class Parent:
    """The values of the variable that tells a nested call of the driver which compiler started it, and why."""

    GCC = "gcc"  # for link-time optimization
    NVCC = "nvcc"  # to compile
    NVCC_ANSWERS = "nvcc-answers"  # to answer a question, such as -E or --dryrun
    NVCC_LISTS_INPUTS = "nvcc-lists-inputs"  # to list its input files for the cache key


class ProgramResult(NamedTuple):
    """The exit status and captured output of a program."""

    status: int  # as a shell reports it: 128 + N after signal N
    stdout: bytes
    stderr: bytes


def run_program(
    program: str,
    argv: list[str],
    environment: dict[str, str],
    *,
    stdin: bytes | None = None,
    capture: tuple[int, ...] = (),
) -> ProgramResult:
    """Run a program, and collect what it writes to the file descriptors in `capture` (1, 2 or both).

    `stdin` must fit in a pipe's buffer. The program inherits open files, such as make's job server. This
    does not use `subprocess`, because importing that takes a third as long as compiling a small file.
    """
    outputs = {_STDOUT: bytearray(), _STDERR: bytearray()}
    child_ends = {}  # each of the child's descriptors, with the pipe that replaces it
    buffers = {}  # each pipe to read, with the buffer for its output
    for descriptor in capture:
        read_end, child_ends[descriptor] = os.pipe()
        buffers[read_end] = outputs[descriptor]
    if stdin is not None:
        child_ends[_STDIN], write_end = os.pipe()
        os.write(write_end, stdin)
        os.close(write_end)

    actions = [(os.POSIX_SPAWN_DUP2, pipe, descriptor) for descriptor, pipe in child_ends.items()]
    child = os.posix_spawn(program, argv, environment, file_actions=actions)
    for pipe in child_ends.values():
        os.close(pipe)
    _drain_pipes(buffers)

    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        status = 128 - status
    return ProgramResult(status, bytes(outputs[_STDOUT]), bytes(outputs[_STDERR]))


def _drain_pipes(buffers: dict[int, bytearray]) -> None:
    """Read each pipe into its buffer until it ends, and close it."""
    open_pipes = list(buffers)
    while open_pipes:
        ready, _, _ = select.select(open_pipes, [], [])
        for pipe in ready:
            chunk = os.read(pipe, 1 << 16)
            buffers[pipe] += chunk
            if not chunk:
                os.close(pipe)
                open_pipes.remove(pipe)


class RealCompiler(NamedTuple):
    """The gcc or nvcc behind a launcher script, and the environment to run it in."""

    program: str
    name: str  # its argv[0]. A compiler prints this as its name, and looks for its own tools beside it.
    first_flags: list[str]  # these go before the project's flags, and are not part of the cache key
    environment: dict[str, str]

    def with_variables(self, variables: dict[str, str]) -> "RealCompiler":
        """Return this compiler with more environment variables."""
        return self._replace(environment=self.environment | variables)

    def replace_process(self, command: Command) -> NoReturn:
        """Run the command in place of this process."""
        os.execve(self.program, self._argv(command), self._environment_for(command))

    def run(
        self, command: Command, *, capture_stdout: bool = True, stdin: bytes | None = None
    ) -> ProgramResult:
        """Run the command as a child process. Its stderr is always captured."""
        capture = (_STDOUT, _STDERR) if capture_stdout else (_STDERR,)
        environment = self._environment_for(command)
        return run_program(self.program, self._argv(command), environment, stdin=stdin, capture=capture)

    def _argv(self, command: Command) -> list[str]:
        return [self.name, *self.first_flags, *command.to_argv()]

    def _environment_for(self, command: Command) -> dict[str, str]:
        """Return the environment to run in. For gcc, it tells nested driver calls that gcc started them.

        For nvcc, the caller has set that variable already.
        """
        if command.syntax is GCC:
            return self.environment | {PARENT_VARIABLE: Parent.GCC}
        return self.environment
