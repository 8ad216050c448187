"""Import torch for a wheel's load while the wheel is still being compiled.

An early process imports torch in a fresh environment, and waits. Once the wheel is built, its load starts as usual, in
a process of its own. If that process reaches `import torch` without doing anything that could change how torch
imports, it stops, and the early process runs the load's steps. Otherwise it carries on, and the early import is
wasted. So a wheel never passes only because torch was imported for it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib.metadata import PathDistribution

from packaging.utils import canonicalize_name

from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.runtime.load import Installation
from tms_wheelkit.runtime.machine import SimulatedMachine
from tms_wheelkit.runtime.probe import NO, RESTART, YES, Answer, LoadResult

_SECONDS_TO_CLEAN_UP = 5

_Install = Callable[[], AbstractContextManager[Installation]]


class HeadStart:
    """A process that imports torch during the compile (the early process), and the thread that answers it."""

    def __init__(self, machine: SimulatedMachine) -> None:
        self._machine = machine
        self._installation: Installation | None = None  # until `take_installation` hands it out
        self._process_id = 0  # 0 unless the early process is running

        # What torch's import depended on. The load may use the early process only if none of it has changed.
        self._startup_state: object = None
        self._refused: list[tuple[str, str]] = []  # the (kind, name) of each question that got a no
        self._allowed_libraries: list[str] = []  # the machine's libraries that torch was allowed to open
        self._mapped: set[str] | None = None  # the files that torch loaded; None until it is imported
        self._top_level_names: set[str] = set()  # the entries of site-packages after the import

        self._steps: Sequence[str] | None = None
        self._results: list[LoadResult] | None = None
        self._import_finished = threading.Event()  # torch is imported, or the attempt has failed
        self._may_continue = threading.Event()  # the early process has its steps, or will get none
        self._process_ended = threading.Event()
        self._closed = threading.Event()  # the build is over, so the environment may be removed

    @contextmanager
    def running(self, install: _Install) -> Iterator[None]:
        """Make the environment with `install` and import torch in it, in the background. Clean up on exit."""
        thread = threading.Thread(target=self._run, args=[install], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed.set()
            self._may_continue.set()
            with suppress(ProcessLookupError):
                if self._process_id:
                    os.killpg(self._process_id, signal.SIGKILL)
            thread.join(_SECONDS_TO_CLEAN_UP)

    def take_installation(self) -> Installation | None:
        """Wait for torch's import, and return its environment. Return None if it failed, or to any later caller."""
        self._import_finished.wait()
        installation, self._installation = self._installation, None
        return installation if self._mapped is not None else None

    def _take_over(
        self,
        installation: Installation,
        steps: Sequence[str],
        machine: SimulatedMachine,
        mapped: Sequence[str],
    ) -> list[LoadResult] | None:
        """Run a load test's imports in the process that already has torch. None if they need a new process."""
        if not self._would_import_the_same(installation, machine, mapped):
            return None
        self._steps = steps
        self._may_continue.set()
        self._process_ended.wait()
        return self._results

    def _would_import_the_same(
        self, installation: Installation, machine: SimulatedMachine, mapped: Sequence[str]
    ) -> bool:
        """Return whether torch would import in the same way now, in a process that has loaded the `mapped` files."""
        is_waiting = not self._may_continue.is_set()
        if not is_waiting or self._mapped is None or not self._mapped.issuperset(mapped):
            return False
        if machine != self._machine or installation.startup_state() != self._startup_state:
            return False
        added = [
            path for path in installation.site_packages.iterdir() if path.name not in self._top_level_names
        ]
        for path in added:
            # torch imports the plugins that entry points name.
            if any(
                entry_point.group.startswith(TORCH) for entry_point in PathDistribution(path).entry_points
            ):
                return False
        added_names = {canonicalize_name(path.name.partition(".")[0].partition("-")[0]) for path in added}
        for kind, name in self._refused:
            if (
                installation.can_supply(kind, name)
                or canonicalize_name(name.partition(".")[0]) in added_names
            ):
                return False
        return all(installation.can_supply("library", name) for name in self._allowed_libraries)

    def _run(self, install: _Install) -> None:
        """Make an environment that lasts until the build is over, and run the process that imports torch in it."""
        try:
            # Failures are ignored here: the load itself meets them again, and reports them.
            with suppress(Exception), install() as installation:
                self._startup_state = installation.startup_state()
                self._installation = installation
                installation.take_over = partial(self._take_over, installation)
                try:
                    self._results = installation.probe([], self._machine, partial(self._answer, installation))
                finally:
                    self._mark_ended()
                    self._closed.wait()
        finally:
            self._mark_ended()

    def _mark_ended(self) -> None:
        """Record that the process that imported torch is gone, and wake every thread that waits for it."""
        self._process_id = 0
        self._may_continue.set()
        self._import_finished.set()
        self._process_ended.set()

    def _answer(self, installation: Installation, kind: str, name: str) -> Answer:
        """Answer a request from the process that imports torch, and remember what that import depended on."""
        if kind == "started":
            self._process_id = int(name)
            return RESTART if self._closed.is_set() else YES
        if kind == "steps":
            self._top_level_names = {path.name for path in installation.site_packages.iterdir()}
            self._mapped = set(name.split("\0"))
            self._import_finished.set()
            self._may_continue.wait()
            return list(self._steps) if self._steps else RESTART
        answer = installation.answer(kind, name)
        is_importing_torch = self._mapped is None
        if is_importing_torch and answer == NO:
            self._refused.append((kind, name))
        elif is_importing_torch and kind == "library":
            self._allowed_libraries.append(name)
        return answer
