"""The load's `import torch` runs beside the compile, and a wheel never gains from that."""

import pytest

from tests.builder.test_build_torch_versions import CXX_FUNCTION, INIT, extension, torch_wheel
from tests.support.projects import build, write_files
from tests.support.wheels import make_wheel

# In a load, it notes whether the wheel was there yet. It also tries a module that it can do without.
NOTING = """
import os
if "/load-" in __file__:
    open({!r}, "a").write("late " if os.path.exists(__path__[0] + "/../tiny") else "early ")
try:
    import wheelkit_optional as optional
except ImportError:
    optional = None
setting = os.environ.get("SETTING")
"""


@pytest.mark.parametrize(
    ("init", "imports"),
    [
        ("import json, torch", "early"),
        ("import os; os.environ['SETTING'] = '1'; import torch; assert torch.setting", "early late"),
        (
            "import sys; sys.modules['wheelkit_optional'] = sys; import torch; assert torch.optional",
            "early late",
        ),
    ],
)
def test_the_early_import_serves_only_where_it_is_the_same(tmp_path, init, imports):
    assert built(tmp_path, init)[1] == imports


def test_a_requirement_that_torch_would_have_imported_is_not_missed(tmp_path):
    make_wheel(tmp_path / "links", {"wheelkit_optional.py": ""}, name="wheelkit_optional", tag="py3-none-any")
    init = "import torch; assert torch.optional"
    assert built(tmp_path, init, '["torch", "wheelkit_optional"]')[1] == "early"
    assert built(tmp_path, init, '"torch wheelkit_optional".split()')[1] == "early late"


def test_a_wheel_that_needs_torch_and_does_not_import_it_first_still_fails(tmp_path):
    init = "import ctypes; ctypes.CDLL('libc10.so'); import torch"
    report, _ = built(tmp_path, init, exit_code=1)
    assert [each["check"] for each in report["findings"] if each["severity"] == "error"] == ["import-failed"]


def built(folder, init, requires='["torch"]', **options):
    """Return the report, and when the loads imported torch."""
    (notes := folder / "notes").write_text("")
    if not list(folder.glob("links/torch-*")):
        torch_wheel(folder / "links", "9.1.0+cu130", INIT + NOTING.format(str(notes)))
    project = write_files(extension(folder / "tiny", CXX_FUNCTION), {"tiny/__init__.py": init})
    setup = project / "setup.py"
    as_cxx = 'extra_link_args=["-Wl,--no-as-needed", "-lstdc++"], extra_objects='
    setup.write_text(setup.read_text().replace('["torch"]', requires).replace("extra_objects=", as_cxx))
    arguments = ("--find-links", folder / "links", "--torch", "9.1")
    report = build(project, *arguments, output=folder / "out", **options).report
    return report, " ".join(notes.read_text().split()[:2])
