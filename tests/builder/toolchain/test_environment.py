"""A build requirement with no wheel is built by the same build, for the same target."""

from tests.support.index_server import IndexServer
from tests.support.projects import MODULE, build, write_files

SETUP = "from setuptools import Extension, setup\nsetup(name={name!r}, version='1', {options})\n"


def project_needing(folder, name, code=""):
    pyproject = f"[build-system]\nrequires = ['setuptools', {name!r}]"
    setup = code + SETUP.format(name="app", options="py_modules=[]")
    return write_files(folder / "app", {"pyproject.toml": pyproject, "setup.py": setup})


def test_its_kernel_and_its_module_are_for_the_target(tmp_path):
    setup = "import subprocess\nsubprocess.check_call('nvcc -Xcompiler -fPIC -c k.cu'.split())\n"
    module = "Extension('_C', ['m.c'], extra_objects=['k.o'], libraries=['cudart'])"
    setup += SETUP.format(name="wheelkit_kernels", options=f"ext_modules=[{module}]")
    files = {"setup.py": setup, "m.c": MODULE, "k.cu": "__global__ void k() {}"}
    code = "import _C\nassert 'aarch64' in _C.__file__\n"
    with IndexServer(tmp_path / "index") as server:
        server.sdist("wheelkit_kernels", "1", files)
        flags = ("--gpu", "spark", "--extra-index-url", server.url)
        report = build(
            project_needing(tmp_path, "wheelkit_kernels", code), *flags, output=tmp_path / "out"
        ).report
    assert [(each["severity"], each["check"]) for each in report["findings"]] == [("note", "no-gpu-code")]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["app-1-py3-none-any.whl"]


def test_a_failure_names_the_requirement_and_its_own_cause(tmp_path):
    broken = "print('an ordinary line\\n' * 99)\nraise RuntimeError('no luck')"
    circular = {"pyproject.toml": "[build-system]\nrequires = ['wheelkit_circular']"}
    with IndexServer(tmp_path / "index") as server:
        server.sdist("wheelkit_broken", "1", {"setup.py": broken})
        server.sdist("wheelkit_circular", "1", circular)
        for name, said, code in (("wheelkit_broken", "no luck", 3), ("wheelkit_circular", "needs itself", 2)):
            flags = (project_needing(tmp_path, name), "--extra-index-url", server.url)
            message = build(*flags, output=tmp_path / "out", exit_code=code).report["error"]["message"]
            assert f"{name}-1.tar.gz" in message and said in message


def test_an_archive_at_a_url_is_fetched_with_its_login(tmp_path):
    setup = SETUP.format(name="wheelkit_by_url", options="py_modules=['wheelkit_by_url']")
    with IndexServer(tmp_path / "index") as server:
        path = server.sdist("wheelkit_by_url", "1", {"setup.py": setup, "wheelkit_by_url.py": ""})
        server.login = ("ci", "S3CRET")
        url = server.url_with(*server.login).partition("/simple")[0] + f"/files/{path.name}"
        project = project_needing(tmp_path, f"wheelkit_by_url @ {url}", "import wheelkit_by_url\n")
        result = build(project, output=tmp_path / "out")
    assert "S3CRET" not in result.stdout + result.stderr
