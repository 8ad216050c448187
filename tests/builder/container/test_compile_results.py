"""The compile caches that containers leave on the host."""

import os
from types import SimpleNamespace

import pytest

from tests.support.built import job
from tests.support.projects import write_files
from tms_wheelkit import cache
from tms_wheelkit.builder.container import compile_results


@pytest.mark.quick
def test_the_projects_that_were_built_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(compile_results, "_MOST_BYTES_KEPT", 25, raising=False)
    caches = cache.section("compiled") / "containers"

    def kept_after_building(name, size=10):
        for folder in caches.glob("*"):
            os.utime(folder, (0, folder.stat().st_mtime - 10))
        inputs = SimpleNamespace(project=SimpleNamespace(name=name))
        results = compile_results.CompileResults(SimpleNamespace(job=job("13.0"), inputs=inputs))
        results.unpack(write_files(tmp_path / name, {f"cache/0/{name}": "x" * size}))
        return "".join(sorted(file.name for file in caches.glob("*/0/*")))

    assert [kept_after_building(name) for name in "abac"] == ["a", "ab", "ab", "ac"]
    assert kept_after_building("d", size=30) == "d"
