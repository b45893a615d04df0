"""The report as a file to share: nothing in it says who ran it, or where their files are."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_FOLDERS = re.compile(r"(?<![\w/:.~])(?:~|\.\.?)?/(?:[^/\s'\"`]+/)+")


def anonymous(report: dict[str, Any], folders: Iterable[Path]) -> dict[str, Any]:
    """Paths keep only their last part. `folders` are the known ones, which may hold spaces."""
    names = {str(folder): folder.resolve().name for folder in folders if len(folder.parts) > 1}
    names[str(Path.home())] = "~"

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        for path in sorted(names.keys() - {"/"}, key=len, reverse=True):
            value = value.replace(path, names[path])
        return _FOLDERS.sub("", value)

    shared: dict[str, Any] = clean(report)
    # Settings that tune speed are numbers. Any other value could be a host or a key.
    settings = shared["machine"]["environment"]
    settings |= {key: "(set)" for key, text in settings.items() if not text.isdigit()}
    return shared


def save(report: dict[str, Any], folders: Iterable[Path]) -> Path:
    """Write a new file in the current folder."""
    path = Path(time.strftime("mlxrt-bench-%Y%m%d-%H%M%S.json"))
    with path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(anonymous(report, folders), indent=2) + "\n")
    return path
