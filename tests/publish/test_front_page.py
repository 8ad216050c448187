"""What the front page says that a wheel fits."""

import json
import os
import re
import subprocess

import pytest

from tests.support.binaries import module
from tests.support.gpu_cases import code, kernel_library
from tests.support.sites import elements, publish, served, wheel
from tests.support.system import install_missing
from tests.support.verifying import RUNTIME, calling
from tests.support.wheels import AARCH64, X86_64

# It makes each set of choices in the front page, and notes what is then shown.
_VISITOR = """<!DOCTYPE html><pre></pre><iframe src="my%20site+1/"></iframe><script>
onload = () => {
  const page = frames[0].document, form = page.querySelector("form");
  const seen = CHOICES.map(choice => {
    form.reset();
    for (const [name, value] of Object.entries(choice))
      form.elements[name][name == "all" ? "checked" : "value"] = value;
    form.dispatchEvent(new Event("change"));
    const shown = [...page.querySelectorAll("[data-installer=uv] pre")].filter(each => each.checkVisibility());
    return [...shown, page.getElementById("status")].map(each => each.textContent);
  });
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def row_of(tmp_path, *arguments, **options):
    """The filters that the wheel's row passes, and the row's words."""
    publish(tmp_path / "site", wheel(tmp_path, *arguments, **options))
    page = tmp_path / "site" / "index.html"
    [row] = elements(page, "tr")[1:]
    html = page.read_text().partition("<tbody>")[2].partition("</table>")[0]
    fits = {name.removeprefix("data-"): value for name, value in row.items() if name.startswith("data-")}
    return fits, " ".join(re.sub("<.*?>", " ", html).split())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tag", "requires_python", "fits", "words"),
    [
        (AARCH64, "", {"architecture": "aarch64", "python": "3.12"}, "aarch64 glibc 2.28+ 3.12 "),
        ("cp314-cp314t-linux_x86_64", "", {"architecture": "x86_64", "python": "3.14t"}, "x86_64 3.14t "),
        ("cp39-cp39-win_amd64", "", {"architecture": "win_amd64", "python": "3.9"}, "win_amd64 3.9 "),
        ("cp310-abi3-any", ">=3.11,<3.14", {"python": "3.11 3.12 3.13"}, "any 3.11 to 3.13 "),
        ("pp311-pypy311_pp73-any", "", {"python": ""}, "any pp311-pypy311_pp73 "),
    ],
)
def test_architecture_and_python(tmp_path, tag, requires_python, fits, words):
    found, text = row_of(tmp_path, tag=tag, headers=[f"Requires-Python: {requires_python}"])
    assert found == fits and text.startswith(words)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("version", "requires", "admitted", "words"),
    [
        ("1", ["torch>=2.11.0,<2.12"], "2.11", " 2.11 "),
        ("1", ["torch==2.9.1"], "2.9", " 2.9.1 "),
        ("1", ["torch===2.9.1"], "2.9", " 2.9.1 "),
        ("1", ["torch>=2.9"], "2.9 2.10", " &gt;=2.9 "),
        ("1+cu130torch2.11", ["torch"], "2.11", " 13.0 2.11 "),
        ("1", ["torch"], None, " not named any "),
        ("1", ['torch==2.9.1; extra == "test"'], None, " not needed "),
    ],
)
def test_torch(tmp_path, version, requires, admitted, words):
    fits, text = row_of(tmp_path, version, requires=requires)
    assert fits.get("torch") == admitted and words in text


def test_an_extension_that_names_no_torch_is_not_said_to_fit_all(tmp_path):
    extension = module(source=calling("_ZN3c105ErrorD1Ev"), needs=["libc10.so"])
    _, text = row_of(tmp_path, tag=AARCH64, requires=["torch"], files={"demo/_C.so": extension})
    assert "built for one release" in text


@pytest.mark.parametrize(
    ("flags", "requires", "gpus", "words"),
    [
        ([code("sm_90", "sm_120", "compute_120")], [RUNTIME], "90 120 121", "H100, GH200 RTX 50 GB10"),
        ([code("compute_110")], [RUNTIME], "110 120 121", "Thor JIT"),
        ([code("sm_90"), code("sm_80")], [RUNTIME], "", "none of those listed"),
        ([code("sm_87")], [RUNTIME], "87", "Orin only with CUDA 13.2+"),
    ],
)
def test_a_gpu_fits_if_it_runs_every_kernel(tmp_path, flags, requires, gpus, words):
    files = {"demo/libk.so": kernel_library(*flags)}
    fits, text = row_of(tmp_path, tag=AARCH64, requires=requires, files=files)
    assert (fits["gpu"], fits["cuda"]) == (gpus, "13") and words in text


@pytest.mark.quick
def test_only_the_build_that_installers_take_is_described(tmp_path):
    for build, torch in (("2", "2.9"), ("10", "2.11")):
        built = wheel(tmp_path, requires=[f"torch=={torch}.*"])
        publish(tmp_path / "site", built.rename(tmp_path / f"demo-1.0-{build}-py3-none-any.whl"))
    assert [row["data-torch"] for row in elements(tmp_path / "site/index.html", "tr")[1:]] == ["2.11"]


@pytest.mark.real
def test_a_browser_shows_the_newest_wheel_that_fits_and_loads_nothing_else(tmp_path):
    hopper, spark = ({"demo/libk.so": kernel_library(code(gpu))} for gpu in ("sm_90", "sm_121"))
    wheel(tmp_path / "in", "1.0+cu130torch2.9", tag=AARCH64, files=hopper)
    wheel(tmp_path / "in", "1.1+cu130torch2.11", tag=AARCH64, files=spark)
    wheel(tmp_path / "in", "1.1+cu128torch2.11", tag=X86_64)
    wheel(tmp_path / "in", "2.0rc1+cu130torch2.11", tag=AARCH64, files=spark)
    publish(tmp_path / "www" / "my site+1", tmp_path / "in")
    cases = [
        ({}, ["1.1+cu130torch2.11", "1.1+cu128torch2.11"]),
        ({"gpu": "90", "architecture": "aarch64"}, ["1.0+cu130torch2.9"]),
        ({"cuda": "12", "python": "3.12"}, ["1.1+cu128torch2.11"]),
        ({"torch": "2.11", "cuda": "13", "all": True}, ["2.0rc1+cu130torch2.11", "1.1+cu130torch2.11"]),
        ({"torch": "2.10"}, []),
    ]
    visitor = tmp_path / "www" / "visit.html"
    visitor.write_text(_VISITOR.replace("CHOICES", json.dumps([choices for choices, _ in cases])))
    install_missing({"chromium": "/usr/bin/chromium"})
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path}/profile", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    with served(visitor.parent) as server, (tmp_path / "seen.html").open("w") as dom:
        subprocess.run(["chromium", *flags, f"{server.url}/visit.html"], stdout=dom, check=True)
    seen = json.loads(elements(tmp_path / "seen.html", "pre")[0]["text"])
    line = (
        "uv pip install demo=={} --index "
        + server.url
        + "/my%20site%2B1/{}/ --index-strategy unsafe-best-match"
    )
    for (_, versions), (*commands, _) in zip(cases, seen, strict=True):
        assert commands == [line.format(each, each.partition("+")[2]) for each in versions]
    assert seen[-1] == ["No wheel here fits these choices."]
    assert {path for path, _ in server.requests} - {"/favicon.ico"} == {"/visit.html", "/my%20site+1/"}
    assert not [each for each in elements(visitor.parent / "my site+1/index.html") if "src" in each]
