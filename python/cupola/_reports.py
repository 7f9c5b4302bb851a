"""Reports that can be printed or written in another form."""

import json
import os
from pathlib import Path
from typing import Any

from cupola import _native


def write(report: dict[str, Any], form: str, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(_native.render(json.dumps(report), form), encoding="utf-8")


class Profile(dict[str, Any]):
    """The time, bytes and share of the roofline of each fused group. It prints as tables."""

    def __str__(self) -> str:
        return _native.render(json.dumps(self), "text")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that Perfetto opens."""
        write(self, "trace", path)
