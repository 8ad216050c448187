"""Published wheels that were built without CUDA, and look-alikes that use it in roundabout ways."""

import pytest

from tests.support.downloads import download
from tests.support.verifying import verify

pytestmark = pytest.mark.real
CHECKS = ("no-gpu-code", "metadata-invalid", "not-executable", "file-conflict", "platform-tag")


@pytest.mark.parametrize(
    ("project", "sha256", "expected"),
    [
        # 2.10.0, aarch64
        ("torch", "5fd4117d89ffd47e3dcc71e71a22efac24828ad781c7e46aaaf56bf7f2796acf", ["no-gpu-code"]),
        # 0.25.0, aarch64
        ("torchvision", "b75deafa2dfea3e2c2a525559b04783515e3463f6e830cb71de0fb7ea36fe233", ["no-gpu-code"]),
        # 0.29.2, aarch64
        ("torchvision", "a47f8f586df22d9e8e436854f9f613448e36788af8fb2e0eba91516034df2189", []),
        # 26.10.0, aarch64
        ("rmm-cu13", "c15b9e3632f713e49912895ec3bc22d4cfb56fb6e9bddb21a635001dd9901322", []),
        # 26.10.2, aarch64
        ("pylibcudf-cu13", "414cb9f6600fffc2d60814c81ab9dc7e8f9aed648847e4fdf0a49d1ae9314f21", []),
    ],
)
def test_only_the_builds_without_cuda_are_faulted(project, sha256, expected):
    findings = verify(download(project, sha256), gpu="gh200").findings
    ours = [each for each in findings if each.check in CHECKS and each.severity != "note"]
    assert [(each.severity, each.check) for each in ours] == [("error", check) for check in expected]
