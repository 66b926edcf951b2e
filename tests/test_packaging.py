"""Installed outside the checkout, it runs the main job."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    copy = tmp_path_factory.mktemp("git") / "tensorherd"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "All", cwd=copy)
    return copy


def installed_beside_a_users_own_modules(repository, tmp_path, origin):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, [site] = tmp_path / "venv/bin/python", tmp_path.glob("venv/lib/*/site-packages")
    package = f"git+file://{repository}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        [package] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    # The dependencies come from this environment. A directory named in a .pth file has its own .pth files ignored.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("client", "worker", "coordinator"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    assert run(python, "-c", "import tensorherd; print(tensorherd.__file__)", cwd=tmp_path).startswith(str(site))
    return python


def test_a_wheel_has_the_command_and_every_file_of_the_package(repository, tmp_path):
    python = installed_beside_a_users_own_modules(repository, tmp_path, "wheel")
    assert "tensorherd 0." in run(python.with_name("tensorherd"), "--version")
    [package] = tmp_path.glob("venv/lib/*/site-packages/tensorherd")
    for folder, _, names in os.walk(repository / "tensorherd", followlinks=True):
        assert {*names} <= {
            each.name for each in (package / Path(folder).relative_to(repository / "tensorherd")).iterdir()
        }


@pytest.mark.long  # A new copy compiles its kernels anew.
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(repository, tmp_path, origin):
    python = installed_beside_a_users_own_modules(repository, tmp_path, origin)
    assert "Paris" in run(python, shutil.copy(ROOT / "examples/demo.py", tmp_path), cwd=tmp_path)
