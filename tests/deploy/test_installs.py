"""The other ways to install. `.ci/check_wheel` covers the sdist and the wheel."""

import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

check = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / ".ci/check_wheel")))


@pytest.fixture
def source(tmp_path):
    return check.copy_sources(tmp_path / "source")


def test_git_url_install_has_the_cpp_kernels(source, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Sources")):
        check.run("git", *command, cwd=source)
    check.install(f"git+{source.as_uri()}", tmp_path / "environment")
    check.exercise(source, tmp_path / "environment", "cpu")


def test_without_a_compiler_it_installs_and_runs_on_torch(source, tmp_path, capfd):
    check.install(source, tmp_path / "environment", CC="no-such-cc", CXX="no-such-c++")
    check.exercise(source, tmp_path / "environment", "torch")
    warning = "RuntimeWarning: owinca_kernels is using its slower torch backend"
    assert capfd.readouterr().err.count(warning) == 2  # once in training, once in prediction


def test_a_compile_error_fails_the_install(source, tmp_path, capfd):
    for file in source.glob("csrc/*.cpp"):
        file.write_text("#error broken on purpose\n")
    with pytest.raises(subprocess.CalledProcessError):
        check.install(source, tmp_path / "environment")
    assert "broken on purpose" in "".join(capfd.readouterr())
