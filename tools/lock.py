#!/usr/bin/env python3
"""Writes third_party/packages.lock.json from packages.bzl. Packages keep their versions unless given --upgrade."""

import argparse
import asyncio
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools import store

OLDEST_HOST = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def wheel_name(requirement: str) -> str:
    return re.sub(r"[_.]", "-", requirement.partition("==")[0]).lower()


def solve_conda(specs: list[str], locked: list[str]) -> list[str]:
    rattler = store.import_rattler()
    host = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in OLDEST_HOST.items()
    ]
    builds = [re.split(r"/|\.conda |\.tar\.bz2 ", line)[1].rsplit("-", 2) for line in locked]
    named = {spec.split()[0] for spec in specs if " " in spec}
    kept = [f"{name} =={version} {build}" for name, version, build in builds if name not in named]
    options = {"platforms": ["linux-64", "noarch"], "virtual_packages": host, "constraints": kept}
    records = asyncio.run(rattler.solve([store.CHANNEL], specs, **options))
    return sorted(f"{record.subdir}/{record.file_name} {record.sha256.hex()}" for record in records)


def solve_wheels(groups: dict[str, Any], lock: dict[str, list[str]]) -> dict[str, list[str]]:
    kept = {wheel_name(line): line.split()[0] for name in groups for line in lock.get(name, [])}
    requirements = [w if "==" in w else kept.get(w, w) for group in groups.values() for w in group["wheels"]]
    fallback = next((group["fallback_index"] for group in groups.values() if "fallback_index" in group), None)
    with tempfile.TemporaryDirectory() as target:
        options = ["--dry-run", "--no-deps", "--ignore-installed", "--quiet", "--report=-", f"--target={target}"]
        report = json.loads(store.pip("install", *options, *requirements, fallback_index=fallback))
    lines = {}
    for item in report["install"]:
        name, sha256 = wheel_name(item["metadata"]["name"]), item["download_info"]["archive_info"]["hashes"]["sha256"]
        lines[name] = f"{name}=={item['metadata']['version']} --hash=sha256:{sha256}"
    return {name: [lines[wheel_name(wheel)] for wheel in group["wheels"]] for name, group in groups.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="take the newest versions that packages.bzl allows")
    old = {} if parser.parse_args().upgrade else json.loads(store.LOCK.read_text())
    tables = store.manifest()
    lock = {name: solve_conda(entry["specs"], old.get(name, [])) for name, entry in tables["CONDA"].items()}
    groups = tables["WHEELS"] | {"bootstrap": {"wheels": tables["BOOTSTRAP"]}}
    lock |= solve_wheels(groups, old)
    store.LOCK.write_text(json.dumps(lock, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    store.run_main(main)
