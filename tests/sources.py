"""The files of packages that the tests only read, and whose dependencies they do without."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def fetch_source(pytestconfig, package, version):
    cache = pytestconfig.rootpath / ".pytest_cache"
    folder = cache / f"{package}-{version}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as target:
            install = [*_installer(), "--no-deps", "--target", target, f"{package}=={version}"]
            subprocess.run(install, check=True)
            with suppress(OSError):  # Another worker got there first.
                Path(target, package).rename(folder)
    return folder


def _installer():
    if uv := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent):
        return [uv, "pip", "install", "--quiet", "--python", sys.executable]
    assert find_spec("pip"), "these tests need uv or pip to fetch other packages' files"
    return [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
