"""The exceptions that a user can meet, each with its exit code."""

from tms_wheelkit.urls import redacted


class WheelkitError(Exception):
    """A failure with a known cause (`message`) and a next step (`fix`)."""

    exit_code = 3

    def __init__(self, message: str, *, fix: str | None = None, remedy: object = None) -> None:
        """Store the message and the fix, without their secrets."""
        self.message = redacted(message)
        self.fix = redacted(fix) if fix else fix
        self.remedy = remedy  # the fix as one of report.remedies, if a program could carry it out
        super().__init__(self.message)

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message


class SettingsError(WheelkitError):
    """A flag, variable or setting is wrong."""

    exit_code = 2


class InputError(WheelkitError):
    """A wheel, sdist or project cannot be read, or is past a limit."""

    exit_code = 2


class BuildError(WheelkitError):
    """The project's own build failed."""


class ToolError(WheelkitError):
    """A program that tms-wheelkit runs has failed, or the disk has."""


class NetworkError(WheelkitError):
    """An index or channel gave no usable answer, or is needed while offline."""


class TimeLimitError(WheelkitError):
    """The build stopped at --time-limit. The next build can continue from the cache."""

    exit_code = 4


class Interrupted(WheelkitError):
    """The user pressed Ctrl-C, or a CI runner cancelled the job."""

    exit_code = 130
