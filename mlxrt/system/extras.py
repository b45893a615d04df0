"""How to add one of mlxrt's extras to the environment that is running."""

import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec


def how_to_install(extra: str) -> str:
    """It names the extra's packages, since mlxrt is installed from a clone that may be gone."""
    of_extra = re.compile(rf"(.+); extra == ['\"]{extra}['\"]")
    packages = [found[1] for found in map(of_extra.fullmatch, requires("mlxrt") or ()) if found]
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
