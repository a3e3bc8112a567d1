"""The self-contained page that shows a trace or a plan."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpar.files.durable import write_text
from mpar.terminal.tables import Table


def write_page(
    path: Path,
    title: str,
    subtitle: str,
    timelines: Sequence[Mapping[str, Any]],
    coords: Mapping[int, Mapping[str, int]],
    tables: Sequence[Table],
    traffic: Sequence[Sequence[int]] = (),
) -> None:
    """A timeline has a `label`, a `unit`, `lanes` of (name, detail, boxes), and `arrows` of (lane, time, lane, time).

    A box is (kind, label, start, end, lines for its tooltip).
    """
    data = {"title": title, "subtitle": subtitle, "timelines": timelines, "coords": coords, "traffic": traffic}
    text = json.dumps(data | {"tables": [table._asdict() for table in tables]}, separators=(",", ":"))
    # With no "<" in it, nothing can end the element it lies in. The page sets names only as text.
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    write_text(path, page.replace("__DATA__", text.replace("<", "\\u003c")), sync=False)
