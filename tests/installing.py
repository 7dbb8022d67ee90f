"""Install a copy of the checkout as a user would. The dependencies are those of this environment."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_in(folder, *command, **options):
    done = subprocess.run(command, text=True, capture_output=True, check=False, cwd=folder, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(how, folder):
    """From a "wheel" or from "git". Returns the folder that it is installed in; the copy is gone by then."""
    source, site = folder / "source", folder / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if how == "wheel":
        run_in(folder, *pip, "wheel", *offline, source)
        (package,) = folder.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run_in(source, "git", *identity, *command)
        package = f"git+{source.as_uri()}"
    run_in(folder, *pip, "install", *offline, "--target", site, package)
    shutil.rmtree(source)
    return site
