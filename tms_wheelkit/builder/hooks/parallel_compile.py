"""Make setuptools compile an extension's files at the same time, instead of one after another.

The project's Python code still runs in order and in one thread, because many setup.py files switch the
compiler object to nvcc and back around each file. Only the wait for each compiler is postponed: until that
code next touches a file or starts a program, or else until the extension's last file.
"""

import os
import selectors
import subprocess
import sys
import threading
from typing import Any

SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# Prefixes of the audit events with which Python code could see or disturb an unfinished compile.
FILE_EVENTS = ("open", "os.", "shutil.", "subprocess.")


class CompilerPool:
    """The compilers that run in the background for one extension."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        # Each entry's data is a process, the path of its object, and the chunks that it has printed.
        self.running = selectors.PollSelector()
        self.is_starting = False  # whether the audit events come from this class itself
        self.reset(total=0)

    def reset(self, total: int) -> None:
        """Prepare for an extension with `total` files."""
        self.total = total
        self.finished = 0
        self.failure = ""  # the message for the first compiler that failed

    def try_start(self, command: Any) -> bool:
        """Start a compile in the background. Return False if the caller has to run the command itself."""
        words = [os.fsdecode(word) for word in command]
        has_source = any(word.endswith(SOURCE_SUFFIXES) for word in words)
        if "-c" not in words or "-o" not in words[:-1] or not has_source:
            return False
        output = words[words.index("-o") + 1]
        if any(key.data[1] == output for key in self.running.get_map().values()):
            self.wait()  # a running compiler writes the same object
        else:
            self.wait(max_running=self.jobs - 1)
        if self.failure:
            return True

        self.is_starting = True
        try:
            process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError:  # setuptools has its own message for this
            return False
        finally:
            self.is_starting = False
        assert process.stdout
        self.running.register(process.stdout, selectors.EVENT_READ, (process, output, []))
        return True

    def wait(self, max_running: int = 0) -> None:
        """Wait until no more than `max_running` compilers are running."""
        while len(self.running.get_map()) > max_running:
            for key, _ in self.running.select():
                process, _, chunks = key.data
                chunk = os.read(key.fd, 1 << 16)
                if chunk:
                    chunks.append(chunk)
                else:
                    self.running.unregister(key.fd)
                    self.finish(process, b"".join(chunks))

    def finish(self, process: Any, messages: bytes) -> None:
        """Print the command and all the messages of a compiler that has ended, and note if it failed."""
        process.stdout.close()
        self.finished += 1
        # In ninja's format, which the progress line reads.
        print(f"[{self.finished}/{self.total}] {' '.join(process.args)}", flush=True)
        sys.stderr.write(messages.decode(errors="replace"))
        if process.wait() and not self.failure:
            self.failure = f"command {process.args[0]!r} failed with exit code {process.returncode}"

    def on_audit_event(self, event: str, arguments: Any) -> None:
        """Wait for all compilers before the project's code touches a file or starts a program."""
        if event.startswith(FILE_EVENTS) and not self.is_starting and is_main_thread():
            self.wait()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install(jobs: int) -> None:
    """Patch distutils so that `CCompiler.compile` runs up to `jobs` compilers at once."""
    # Imported here because setuptools provides distutils, once it has been imported itself.
    from distutils.ccompiler import CCompiler
    from distutils.errors import CompileError

    original_compile = CCompiler.compile
    spawn_name = "call" if hasattr(CCompiler, "call") else "spawn"  # the method that runs one command
    original_spawn = getattr(CCompiler, spawn_name)
    pools: list[CompilerPool] = []  # empty until the pool is first needed

    def compile(self: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
        """Run the original `compile` with its compilers in the background, and wait for them all."""
        # A project that uses threads, or starts compilers in its own way, is left alone.
        overrides_spawn = spawn_name in vars(self) or getattr(type(self), spawn_name) is not original_spawn
        if overrides_spawn or not is_main_thread() or len(sources) < 2:
            return original_compile(self, sources, *arguments, **options)
        if not pools:  # not earlier, since an audit hook slows everything and cannot be removed
            pools.append(CompilerPool(jobs))
            sys.addaudithook(pools[0].on_audit_event)
        pool = pools[0]
        pool.reset(total=len(sources))

        def spawn(command: Any, **spawn_options: Any) -> None:
            """Start a command in the background, or else run it after the others. Raise if any has failed."""
            if spawn_options or not pool.try_start(command):
                pool.wait()
                if not pool.failure:
                    original_spawn(self, command, **spawn_options)
            if pool.failure:
                raise CompileError(pool.failure)

        setattr(self, spawn_name, spawn)
        try:
            objects = original_compile(self, sources, *arguments, **options)
        finally:
            vars(self).pop(spawn_name, None)
            pool.wait()
        if pool.failure:
            raise CompileError(pool.failure)
        return objects

    CCompiler.compile = compile  # type: ignore[method-assign]
