"""Requirements files and locks, as people and tools write them."""

import hashlib

import pytest

from tests.support.environments import PURE, SPARK, binary, judge, judged, versions

LOCK = 'lock-version = "1.0"\ncreated-by = "tests"\n'
TEXT = """# caf\u00e9
one>=1 \\
    ; platform_machine == "aarch64"  # why
two[more]\t==1.0
never; sys_platform == "win32"
"""


@pytest.fixture
def index(index):
    for name in ("one", "two", "three"):
        for version in ("1.0", "2.0", "3.0rc1"):
            requires = ['three; extra == "more"'] if name == "two" else []
            index.wheel(name, version, tag=PURE, requires=requires)
    return index


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_however_it_is_saved(index, encoding, line_end):
    report = judge(index, TEXT.replace("\n", line_end).encode(encoding))
    assert versions(report) == {"one": "2.0", "two": "1.0", "three": "2.0"} and not report["skipped"]


def test_nested_files_count_from_their_own_folder_and_a_constraint_installs_nothing(index, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/base.txt").write_text("two[more]\n--constraint=limits.txt")
    (tmp_path / "deep/limits.txt").write_text("three<2\none<2")
    assert versions(judge(index, "-r deep/base.txt")) == {"two": "2.0", "three": "1.0"}


def test_index_lines_and_variables(index, tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", index.url)
    own = binary(index, "own")
    del index.files[own.name]
    (tmp_path / "r.txt").write_text(
        "-i ${WHERE}\n--find-links index\n--pre\n--trusted-host 127.0.0.1\none\nown"
    )
    assert versions(judged("-r", "r.txt", *SPARK)) == {"one": "3.0rc1", "own": "1.0"}


def test_a_wheel_by_its_path_or_url(index):
    text = f"./index/one-1.0-{PURE}.whl\ntwo[more] @ {index.root}/files/two-1.0-{PURE}.whl"
    assert versions(judge(index, text)) == {"one": "1.0", "two": "1.0", "three": "2.0"}


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "-e git+https://example.invalid/a.git#egg=a",
        "git+https://user:secret@example.invalid/a.git@v1",
        "a @ git+ssh://git@example.invalid/a.git",
        "./folder[dev]",
        "https://example.invalid/a-1.0.tar.gz",
        "-r https://example.invalid/more.txt",
        "--prefer-binary three",
    ],
)
def test_a_line_that_cannot_be_checked_is_named_and_the_rest_go_on(index, line):
    report = judge(index, f"one\n{line}\ntwo")
    assert versions(report) == {"one": "2.0", "two": "2.0"} and "secret" not in str(report)
    assert ["requirements.txt:2 was not checked" in each["reason"] for each in report["skipped"]] == [True]


@pytest.mark.parametrize(
    "line",
    ["two=1.0", "pip install two", "--no-such-flag", "two\u00a0==1.0", "gone.whl", "-r requirements.txt"]
    + [f"{option}{'a' * 300}.whl" for option in ("", "-r ")],
    ids=lambda line: line[:20],
)
def test_a_line_that_pip_refuses_is_an_error(index, line):
    report = judge(index, f"one\n{line}")
    assert [(f["check"], f["line"]) for f in report["findings"]] == [("metadata-invalid", 2)]
    assert versions(report) == {"one": "2.0"}


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("# nothing", "r.txt", "no requirement that can be checked"),
        ("-e .", "r.txt", "r.txt:1: . is an editable"),
        ("-r absent.txt", "r.txt", "r.txt:1: pip refuses `-r absent.txt`"),
        (
            f"{LOCK}[[packages]]\nname = 'a'\nmarker = \"extra == 'a'\"\ndirectory = {{path = '.'}}",
            "pylock.toml",
            "cannot be evaluated",
        ),
        (b"one # caf\xe9", "r.txt", "not UTF-8 on line 1"),
        ("one\n" * 50_001, "r.txt", "over 50,000 lines"),
        ('[project]\nname = "a"', "pylock.toml", "is no pylock.toml"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_gives_nothing_is_refused(index, text, name, cause):
    assert cause in judge(index, text, name=name, exit_code=2)["error"]["message"]


def test_a_line_for_another_platform_hides_nothing(index):
    other = ' ; sys_platform == "darwin"'
    report = judge(
        index, f"one --config-settings=a=b\none @ git+https://example.invalid/a{other}\n./gone.whl{other}"
    )
    assert versions(report) == {"one": "2.0"} and report["skipped"] == []


@pytest.mark.parametrize(
    "lines",
    ["one==1.0 --hash=sha256:00", "one==1.0 {}\ntwo==1.0", "one==1.0 --hash=sha512:00", "one==1.0 {}\n-e ."],
)
def test_a_hashed_file_that_pip_refuses_though_the_index_lists_no_hash(index, lines):
    index.hashes = False
    right = f"--hash=sha256:{sha256(index.files[f'one-1.0-{PURE}.whl'].path).upper()}"
    assert judge(index, f"one==1.0 {right}")["ok"] and not judge(index, lines.format(right))["ok"]


def test_a_hash_without_a_pin_is_a_warning(index):
    report = judge(index, f"one --hash=sha256:{sha256(index.files[f'one-1.0-{PURE}.whl'].path)}")
    assert versions(report) == {"one": "1.0"} and [f["severity"] for f in report["findings"]] == ["warning"]


def test_a_login_is_hidden_before_a_line_is_cut(index):
    report = judge(index, f"one\n--wrong https://me:{'s3cret' * 30}@example.invalid/simple")
    assert not report["ok"] and "s3cret" not in str(report)


def test_an_index_line_replaces_an_extra_index_of_the_command_line_and_says_so(index, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "r.txt").write_text("-i empty\none")
    report = judged("-r", "r.txt", "--extra-index-url", index.url)
    assert list(report["errors"]) == ["one"] and "r.txt:1 replaces it" in report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--only-binary :all:\nsource", "--only-binary rules out its sdist"),
        ("--no-binary one\none", "--no-binary rules out its wheels"),
        ("--only-final one\none>2", "--only-final rules them out"),
        ("old", "the invalid requirement `one>=1.*`"),
        ("variant", "wheel variants (cu13)"),
        ("one\nindex/variant-1.0-py3-none-any-cu13.whl", "`cu13` makes it a wheel variant"),
    ],
)
def test_a_refusal_names_its_cause(index, text, cause):
    index.sdist("source")
    index.wheel("old", tag=PURE, requires=["one>=1.*"])
    index.wheel("variant", tag=f"{PURE}-cu13", wheel_tag=PURE)
    (found,) = judge(index, text)["findings"]
    assert found["severity"] == "error" and cause in found["message"]


@pytest.mark.parametrize("trusted", ["", "--trusted-host mirror.invalid"])
def test_a_plain_http_index_that_pip_would_not_trust_is_named(index, trusted):
    report = judge(index, f"--extra-index-url http://mirror.invalid/simple\n{trusted}\none", "--offline")
    assert any("--trusted-host" in each["reason"] for each in report["skipped"]) == (not trusted)


def test_a_conflict_names_its_own_lines_and_no_others(index, tmp_path):
    index.wheel("new", tag=PURE, requires=["one>=2"])
    index.wheel("easy", tag=PURE, requires=["one>=1"])
    (tmp_path / "c.txt").write_text("one<9")
    (found,) = judge(index, "one!=7\neasy\nnew\none==1.0\n-c c.txt")["findings"]
    message = found["message"].replace(f"{index.folder.parent}/", "")
    assert (
        message
        == "requirements.txt:4 asks for one==1.0, but new 1.0 (from requirements.txt:3) requires one>=2"
    )
    (tmp_path / "c.txt").write_text("one<9\none<2")
    (found,) = judge(index, "new\n-c c.txt")["findings"]
    assert "(under one<2 of " in found["message"] and "one<9" not in found["message"]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("uv.toml", 'override-dependencies = ["one==1.0"]', "override-dependencies in"),
        ("uv.toml", '[pip]\ntorch-backend = "cu130"', "torch-backend in"),
        ("uv.toml", "not-invented-yet = true", "not-invented-yet in"),
        (
            "uv.toml",
            '[[index]]\nurl = "index"\ndefault = true\nexclude-newer = "1 day"',
            "index.exclude-newer",
        ),
        ("uv.toml", '[[index]]\nurl = "index"', "index of"),
        ("uv.toml", "= broken", "uv's configuration"),
        ("pyproject.toml", '[tool.uv]\nconstraint-dependencies = ["one<2"]', "constraint-dependencies in"),
        ("pyproject.toml", '[tool.uv]\nexclude-newer = "2020-01-01"', "exclude-newer in"),
        ("pyproject.toml", '[tool.uv.sources]\none = {path = "."}', "sources.one in"),
        ("UV_TORCH_BACKEND", "auto", "UV_TORCH_BACKEND"),
        ("UV_RESOLUTION", "lowest", "UV_RESOLUTION"),
        ("PIP_UPLOADED_PRIOR_TO", "P7D", "PIP_UPLOADED_PRIOR_TO"),
        ("UV_LINK_MODE", "copy", None),
        ("uv.toml", "compile-bytecode = true\noverride-dependencies = []\nno-build = false", None),
    ],
)
def test_a_setting_that_is_not_followed_is_named(index, tmp_path, monkeypatch, name, text, named):
    monkeypatch.delenv("UV_NO_CONFIG")
    for variable in ("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(variable, str(tmp_path))
    if name.isupper():
        monkeypatch.setenv(name, text)
    else:
        (tmp_path / name).write_text(text)
    assert [named in each["reason"] for each in judge(index, "one")["skipped"]] == [True] * bool(named)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_hashes_that_were_locked_on_another_architecture(index):
    arm, intel = binary(index, "demo", requires=["one"]), binary(index, "demo", arch="x86_64")
    one = f"one==1.0 --hash=sha256:{sha256(index.files[f'one-1.0-{PURE}.whl'].path)}\n"
    demo = f"demo==1.0 \\\n    --hash=sha256:{sha256(intel)}"
    assert {name: check for name, (check, _) in judge(index, demo)["errors"].items()} == {
        "demo": "dependency-unavailable",
        "one": "dependency-missing",
    }
    assert judge(index, f"{one}{demo} --hash sha256:{sha256(arm)}")["ok"]


def lock(index, *entries, top=""):
    text = f'{LOCK}requires-python = "==3.12.3"\n{top}\n'
    for wheel, marker in entries:
        name, version = wheel.name.split("-")[:2]
        file = f'{{url = "{index.root}/files/{wheel.name}", hashes = {{sha256 = "{sha256(wheel)}"}}}}'
        text += f'[[packages]]\nname = "{name}"\nversion = "{version}"\nwheels = [{file}]\n{marker}\n'
    return text


def test_a_lock_is_checked_by_its_own_files(index):
    binary(index, "demo", gpus=[120])
    intel, old = binary(index, "demo", arch="x86_64", gpus=[120]), binary(index, "old", gpus=[90])
    text = lock(index, (intel, ""), (old, "marker = \"'gpu' in extras\""))
    report = judge(index, text, name="pylock.toml")
    assert list(report["errors"]) == ["demo"] and "x86_64 only" in report["findings"][0]["message"]
    assert "lock again" in report["errors"]["demo"][1]
    refused = judge(index, text, "--python", "3.11", name="pylock.toml", exit_code=2)
    assert "is for Python ==3.12.3, not 3.11" in refused["error"]["message"]


def test_a_locks_extras_and_groups_count_when_they_are_named(index):
    entries = [(binary(index, "demo"), "marker = \"'gpu' in extras\"")]
    entries += [(binary(index, "tool"), "marker = \"'ci' in dependency_groups\"")]
    text = lock(index, *entries, top='extras = ["gpu"]\ndependency-groups = ["ci"]')
    for flags, name in ((("--extra", "gpu"), "demo"), (("--group", "ci"), "tool")):
        assert list(versions(judge(index, text, *SPARK, *flags, name="pylock.toml"))) == [name]
    assert (
        judge(index, text, *SPARK, "--extra", "cpu", name="pylock.toml", exit_code=2)["error"]["fix"]
        == "it has gpu"
    )


@pytest.mark.parametrize(
    ("top", "entry"),
    [("environments = [\"platform_machine == 'x86_64'\"]", ""), ("", 'requires-python = ">=3.13"')],
)
def test_a_lock_that_rules_the_target_out(index, top, entry):
    assert not judge(index, lock(index, (binary(index, "demo"), entry), top=top), name="pylock.toml")["ok"]


@pytest.mark.parametrize("arguments", [("-r", "loop"), ("loop/a-1.0-py3-none-any.whl",), ("--venv", "env")])
def test_a_link_that_leads_to_itself(index, tmp_path, arguments):
    (tmp_path / "env/lib/python3.12").mkdir(parents=True)
    for link in (tmp_path / "loop", tmp_path / "env/lib/python3.12/site-packages"):
        link.symlink_to(link.name)
    assert arguments[-1] in judged(*arguments, exit_code=2)["error"]["message"]
