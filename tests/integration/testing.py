import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# What Bazel set for this test would mislead the programs that it starts.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "RUNFILES", "JAVA_RUNFILES", "TEST", "BUILD_WORK", "XML_OUTPUT", "BAZEL_TEST"))
}


def run(*command, cwd, status=0, **options):
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    done = subprocess.run(command, cwd=cwd, text=True, **options)
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


def copy_checkout(folder):
    """The files that git has or would take, as they are now."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, folder / name)
    return folder
