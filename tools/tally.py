#!/usr/bin/env python3
"""Counts test cases for .ci/run. `keep EVENTS DIR` saves the results of a Bazel run; `count DIR` prints the total."""

import hashlib
import json
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def keep(events: Path, folder: Path) -> None:
    """Files are named by their contents, so a result that a later run takes from the cache counts once."""
    for event in map(json.loads, events.read_text().splitlines()):
        for file in event.get("testResult", {}).get("testActionOutput", []):
            if file["name"] == "test.xml":
                data = Path(unquote(urlparse(file["uri"]).path)).read_bytes()
                (folder / f"{hashlib.sha256(data).hexdigest()}.xml").write_bytes(data)


def count(folder: Path) -> str:
    cases = [
        {child.tag for child in c} for file in folder.glob("*.xml") for c in ElementTree.parse(file).iter("testcase")
    ]
    failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
    skipped = sum("skipped" in tags for tags in cases)
    # A step that failed without a failed case, such as a build or the lint, is not to read as success.
    steps = len(list(folder.glob("*.failed")))
    return f"{len(cases) - failed - skipped} passed, {max(failed, steps)} failed, {skipped} skipped"


if __name__ == "__main__":
    if sys.argv[1] == "keep":
        keep(*map(Path, sys.argv[2:]))
    else:
        print(count(Path(sys.argv[2])))
