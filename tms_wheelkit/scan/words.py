"""What the build files say, reduced to words. Each reader of a build language yields these."""

from typing import NamedTuple

from tms_wheelkit.scan.reach import Reach

GAP = "\0"  # in a word's text: a part that is not known until the build runs


class Word(NamedTuple):
    """A flag, path or other string. A macro definition is spelt `-DNAME=VALUE` whatever the language."""

    text: str
    file: str
    line: int
    reach: Reach
    context: str = ""  # the variables, keys and commands that it goes to
    fallback: bool = False  # a default or one of several guesses, not the only choice
    for_sources: tuple[str, ...] = ()  # it counts only if one of these is compiled

    @property
    def shown(self) -> str:
        return self.text.replace(GAP, "...")
