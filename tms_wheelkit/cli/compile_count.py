"""Track a compile's progress from the counts that ninja, CMake's Makefiles and the setuptools hook print."""

import re
from dataclasses import dataclass

_COUNT = re.compile(r"\[(?P<done>\d{1,7})/(?P<total>\d{1,7})\] |\[ *(?P<percent>\d{1,3})%\] ")


@dataclass
class CompileCount:
    """How many files are compiled so far. A build with several extensions starts a new count for each."""

    done: int = 0
    total: int = 0
    is_percent: bool = False
    _started_at: float = 0
    _last_count_at: float = 0
    _last_line_at: float | None = None

    def read(self, line: str, now: float) -> None:
        """Update the count from one line of the build's log, which was printed at the time `now`."""
        match = _COUNT.match(line)
        if match:
            self.is_percent = match["percent"] is not None
            if self.is_percent:
                done, total = int(match["percent"]), 100
            else:
                done, total = int(match["done"]), int(match["total"])
            if self._starts_new_count(done):
                # A count is printed when its file is done, so the work began at the previous line.
                self._started_at = now if self._last_line_at is None else self._last_line_at
            self.done = done
            self.total = total
            self._last_count_at = now
        self._last_line_at = now

    def _starts_new_count(self, done: int) -> bool:
        """Return whether a line that reports `done` files begins a new count instead of continuing this one."""
        if self.total == 0 or done < self.done:
            return True
        return self.done == self.total and done != self.total

    @property
    def is_under_way(self) -> bool:
        """Whether a count has begun and has files left."""
        return self.done < self.total

    def __str__(self) -> str:
        return f"{self.done}%" if self.is_percent else f"{self.done} of {self.total} files"

    def with_time_left(self, now: float) -> str:
        """Return the count with an estimate, such as "2 of 11 files, about 9 min left"."""
        if not self.done:
            return str(self)
        end = self._started_at + (self._last_count_at - self._started_at) * self.total / self.done
        minutes = round((end - now) / 60)
        if minutes <= 0:
            return f"{self}, under a minute left"
        if minutes < 60:
            return f"{self}, about {minutes} min left"
        return f"{self}, about {minutes // 60} h {minutes % 60} min left"
