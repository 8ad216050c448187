"""How far a compile is, by the counts that ninja, CMake's Makefiles and our setuptools hook print."""

import re
from dataclasses import dataclass

_COUNT = re.compile(r"\[(\d{1,7})/(\d{1,7})\] |\[ *(\d{1,3})%\] ")


@dataclass
class CompileCount:
    """A build with several extensions counts the files of each in turn."""

    done: int = 0
    total: int = 0
    is_percent: bool = False
    _started: float = 0
    _counted: float = 0
    _last_line: float | None = None

    def read(self, line: str, now: float) -> None:
        if found := _COUNT.match(line):
            done, total = (int(found[3]), 100) if found[3] else (int(found[1]), int(found[2]))
            if not self.total or done < self.done or self.done == self.total != done:
                # A count is printed when its file is done, so the work began at the line before.
                self._started = now if self._last_line is None else self._last_line
            self.done, self.total, self.is_percent, self._counted = done, total, bool(found[3]), now
        self._last_line = now

    @property
    def is_under_way(self) -> bool:
        return self.done < self.total

    def __str__(self) -> str:
        return f"{self.done}%" if self.is_percent else f"{self.done} of {self.total} files"

    def with_time_left(self, now: float) -> str:
        if not self.done:
            return str(self)
        end = self._started + (self._counted - self._started) * self.total / self.done
        minutes = round((end - now) / 60)
        hours = f"{minutes // 60} h " if minutes >= 60 else ""
        return f"{self}, {f'about {hours}{minutes % 60} min' if minutes > 0 else 'under a minute'} left"
