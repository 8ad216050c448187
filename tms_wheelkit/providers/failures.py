"""Failures that cost one package its answer, where a plain NetworkError ends the run."""

from tms_wheelkit.errors import NetworkError


class NotCached(NetworkError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not in the cache", fix="run once without --offline")


class UnusableFile(NetworkError):
    """The index lists a file that is gone, or is not what its name says."""

    def __init__(self, filename: str, reason: str) -> None:
        super().__init__(f"{filename} {reason}", fix="tell the index's owner, or use another index")
