"""Reading a project whose setup.py is nested more deeply than Python can write out again."""

import pytest

from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.switches import likely_switches

pytestmark = pytest.mark.quick
SUM = "+".join("1" * 1200)


@pytest.mark.parametrize(
    "code", [f"x = {SUM}", f"if {SUM}: pass", f"({SUM}).f('NAME')"], ids=["sum", "if", "call"]
)
def test_what_follows_it_is_still_read(tmp_path, code):
    (tmp_path / "setup.py").write_text(f"{code}\nimport numpy, os\nos.getenv('USE_CUDA')\n")
    assert read_project(tmp_path).setup_imports == ("numpy",)
    assert list(map(str, likely_switches(tmp_path))) == ["--env USE_CUDA=1"]
