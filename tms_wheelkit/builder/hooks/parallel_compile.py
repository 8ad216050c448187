"""Lets setuptools compile an extension's files at the same time, where it would do one after another.

The project's Python still runs in one thread and in order, because many a setup.py switches the compiler object
to nvcc and back around each file. Only the wait is put off: until that Python next touches a file or starts
a program, or else until the extension's last file.
"""

import os
import selectors
import subprocess
import sys
import threading
from typing import Any

SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu")
TOUCHES_FILES = ("open", "os.", "shutil.", "subprocess.")


class Compilers:
    def __init__(self, jobs: int) -> None:
        self.jobs, self.running, self.is_busy = jobs, selectors.PollSelector(), False
        self.begin(0)

    def begin(self, total: int) -> None:
        self.done, self.total, self.failure = 0, total, ""

    def start(self, command: Any) -> bool:
        """Returns False for a command that has to run alone."""
        words = [os.fsdecode(word) for word in command]
        if "-c" not in words or "-o" not in words[:-1] or not any(word.endswith(SOURCES) for word in words):
            return False
        output = words[words.index("-o") + 1]
        is_taken = any(key.data[1] == output for key in self.running.get_map().values())
        self.wait(0 if is_taken else self.jobs - 1)
        if self.failure:
            return True
        self.is_busy = True
        try:
            process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError:  # setuptools has its own words for this
            return False
        finally:
            self.is_busy = False
        assert process.stdout
        self.running.register(process.stdout, selectors.EVENT_READ, (process, output, []))
        return True

    def wait(self, most: int = 0) -> None:
        """Until no more than `most` are running. Each one's messages are printed together."""
        while len(self.running.get_map()) > most:
            for key, _ in self.running.select():
                process, _, said = key.data
                said.append(os.read(key.fd, 1 << 16))
                if not said[-1]:
                    self.running.unregister(key.fd)
                    process.stdout.close()
                    self.done += 1
                    # As ninja prints it, for the progress line.
                    print(f"[{self.done}/{self.total}] {' '.join(process.args)}", flush=True)
                    sys.stderr.write(b"".join(said).decode(errors="replace"))
                    if process.wait() and not self.failure:
                        self.failure = (
                            f"command {process.args[0]!r} failed with exit code {process.returncode}"
                        )

    def audit(self, event: str, arguments: Any) -> None:
        if event.startswith(TOUCHES_FILES) and not self.is_busy and is_main_thread():
            self.wait()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install(jobs: int) -> None:
    from distutils.ccompiler import CCompiler
    from distutils.errors import CompileError

    compile_in_turn = CCompiler.compile
    compilers: list[Compilers] = []
    name = "call" if hasattr(CCompiler, "call") else "spawn"
    run = getattr(CCompiler, name)

    def compile(self: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
        # A project with threads, or with a way of its own to start compilers, is left to them.
        is_plain = is_main_thread() and name not in vars(self) and getattr(type(self), name) is run
        if not is_plain or len(sources) < 2:
            return compile_in_turn(self, sources, *arguments, **options)
        if not compilers:  # an audit hook cannot be taken off, and slows all that follows
            compilers.append(Compilers(jobs))
            sys.addaudithook(compilers[0].audit)
        pool = compilers[0]
        pool.begin(len(sources))

        def start(command: Any, **more: Any) -> None:
            if more or not pool.start(command):
                pool.wait()
                if not pool.failure:
                    run(self, command, **more)
            if pool.failure:
                raise CompileError(pool.failure)

        setattr(self, name, start)
        try:
            objects = compile_in_turn(self, sources, *arguments, **options)
        finally:
            vars(self).pop(name, None)
            pool.wait()
        if pool.failure:
            raise CompileError(pool.failure)
        return objects

    CCompiler.compile = compile  # type: ignore[method-assign]
