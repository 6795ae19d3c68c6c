"""Installs the packages of third_party/packages.bzl, once for all of a user's workspaces.

It runs on the host's Python with the standard library alone. `store.py NAME` prints the package's folder.
"""

import ast
import asyncio
import fcntl
import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

THIRD_PARTY = Path(__file__).absolute().parent.parent / "third_party"
LOCK = THIRD_PARTY / "packages.lock.json"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "arm-aot"
CHANNEL = "conda-forge"
# One platform for all hosts, so that each picks the file whose hash is in the lock.
WHEEL_PLATFORM = ["--only-binary=:all:", *(f"--platform=manylinux_2_{n}_x86_64" for n in range(28, 4, -1))]
WHEEL_PLATFORM += ["--platform=manylinux2014_x86_64"]
RECIPE = 1  # Raise it when a change to this file changes what is installed.

Entry = dict[str, Any]


class ToolError(Exception):
    pass


def manifest() -> dict[str, Any]:
    return literals(THIRD_PARTY / "packages.bzl")


def literals(file: Path) -> dict[str, Any]:
    """The variables of a .bzl file that holds only literals."""
    statements = ast.parse(file.read_text()).body
    return {ast.unparse(s.targets[0]): ast.literal_eval(s.value) for s in statements if isinstance(s, ast.Assign)}


def package(name: str) -> Path:
    """The folder of a package, which is installed first if need be."""
    tables, lock = manifest(), json.loads(LOCK.read_text())
    installers = {"WHEELS": _install_wheels, "CONDA": _install_conda, "DEBIAN": _install_debian}
    entry: Entry
    if name == "bootstrap":
        install, entry = _install_bootstrap, {}
    else:
        install, entry = next((f, tables[kind][name]) for kind, f in installers.items() if name in tables[kind])
    keys = ("aliases", "drop", "edits", "packages", "programs", "relocatable", "strip")
    recipe = {key: entry[key] for key in keys if key in entry}
    if install is not _install_debian:
        recipe["locked"] = lock[name]
    digest = hashlib.sha256(json.dumps([RECIPE, recipe], sort_keys=True).encode()).hexdigest()
    folder = CACHE / f"{name}-{digest[:12]}"
    complete = folder / ".complete"
    if complete.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Installing {name} in {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted run left.
            folder.mkdir()
            install(folder, entry | recipe)
            for file in [file for pattern in entry.get("strip", []) for file in folder.glob(pattern)]:
                strip(file)
            complete.touch()
    return folder


def run(*command: str | Path, **options: Any) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, **options)
    except FileNotFoundError:
        raise ToolError(f"{command[0]} is needed and is not installed") from None
    if done.returncode:
        raise ToolError(f"{' '.join(map(str, command[:4]))} ... failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def pip(*arguments: str | Path, fallback_index: str | None = None) -> str:
    """Runs the pip that the pinned Python bundles, with the user's pip configuration."""
    root = package("python")
    wheel = next(root.glob("lib/python3*/ensurepip/_bundled/pip-*.whl"))
    command = [
        root / "bin/python3.11",
        "-sB",
        wheel / "pip",
        *arguments,
        "--disable-pip-version-check",
        *WHEEL_PLATFORM,
    ]
    try:
        return run(*command)
    except ToolError as error:
        if fallback_index and re.search(r"No matching distribution found for \S+\+cpu", str(error)):
            return run(*command, f"--extra-index-url={fallback_index}")
        raise


def import_rattler() -> Any:
    sys.path.insert(0, str(package("bootstrap")))
    import rattler.exceptions  # optional

    return rattler


def _pip_install(folder: Path, entry: Entry) -> list[str]:
    requirements = folder / "requirements.txt"
    requirements.write_text("\n".join(entry["locked"]))
    return ["install", "--no-deps", "--no-compile", "--require-hashes", f"--target={folder}", f"-r{requirements}"]


def _install_bootstrap(folder: Path, entry: Entry) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        python: str | Path = sys.executable
        if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
            run(python, "-m", "venv", scratch)  # If this fails too, it names the system package to install.
            python = Path(scratch, "bin/python")
        run(python, "-m", "pip", *_pip_install(folder, entry))


def _install_wheels(folder: Path, entry: Entry) -> None:
    pip(*_pip_install(folder, entry), fallback_index=entry.get("fallback_index"))
    # Scripts and records name this machine's paths, which would defeat a shared cache.
    scripts = [f"bin/{file.name}" for file in folder.glob("bin/*") if file.read_bytes().startswith(b"#!")]
    _trim(folder, [*scripts, "share", "requirements.txt", "*.dist-info/RECORD", *entry.get("drop", [])])
    _precompile(package("python"), folder)


def _install_conda(folder: Path, entry: Entry) -> None:
    rattler = import_rattler()
    channel, records = rattler.Channel(CHANNEL).base_url, []
    for line in entry["locked"]:
        path, sha256 = line.split()
        subdir, file = path.split("/")
        name, version, build = re.sub(r"\.(conda|tar\.bz2)$", "", file).rsplit("-", 2)
        record = rattler.PackageRecord(
            name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        records.append(rattler.RepoDataRecord(record, file, channel + path, channel))
    # Conda writes the prefix into files. A fixed one gives the same bytes on every machine.
    prefix = "/arm-aot" if entry.get("relocatable", True) else None
    options = {"execute_link_scripts": False, "show_progress": False, "alternative_target_prefix": prefix}
    with tempfile.TemporaryDirectory(dir=CACHE) as downloads:
        try:
            asyncio.run(rattler.install(records, folder, cache_dir=downloads, **options))
        except rattler.exceptions.InstallerError as error:
            raise ToolError(f"cannot install from {CHANNEL}: {error}") from None
    _trim(folder, ["conda-meta", "**/__pycache__", *entry.get("drop", [])])
    for files, pattern, replacement in entry.get("edits", []):
        for file in folder.glob(files):
            file.write_text(re.sub(pattern, replacement, file.read_text()))
    for name, command in entry.get("aliases", {}).items():
        _write_launcher(folder / "bin" / name, command)
    for library in folder.glob("lib/python3.*/os.py"):
        _precompile(folder, library.parent)


def _install_debian(folder: Path, entry: Entry) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        # Private state needs no root, and an empty status makes apt name every library, installed here or not.
        settings = {"Dir::State::lists": "lists", "Dir::State::status": "status", "Dir::Cache": "cache"}
        apt = ["apt-get", "-oDebug::NoLocking=1", *(f"-o{key}={scratch}/{path}" for key, path in settings.items())]
        for path in ("lists/partial", "cache/archives/partial"):
            Path(scratch, path).mkdir(parents=True)
        Path(scratch, "status").touch()
        run(*apt, "update")
        plan = run(*apt, "install", "--simulate", "--no-install-recommends", *entry["packages"])
        versions = dict(re.findall(r"^Inst (\S+) \((?:\d+:)?(\S+)", plan, re.MULTILINE))
        for name, version in entry["packages"].items():
            if not versions[name].startswith(version):
                raise ToolError(f"{name} {version} is needed, as in Debian 12, but apt offers {versions[name]}")
        # The C library must match the host's loader. Other programs' packages are there for install scripts.
        wanted = re.compile(rf"lib(?!c6$)|zlib|{'|'.join(entry['packages'])}|binutils|qemu|fontconfig")
        run(*apt, "download", *filter(wanted.match, versions), cwd=scratch)
        for archive in sorted(Path(scratch).glob("*.deb")):
            run("dpkg-deb", "--extract", archive, folder)
    _trim(folder, entry["drop"])
    folders = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu/pulseaudio"]
    libraries = ":".join(f"$root/{path}" for path in folders)
    (folder / "bin").mkdir(exist_ok=True)
    for program in [path for pattern in entry["programs"] for path in folder.glob(pattern)]:
        _write_launcher(folder / "bin" / program.name, program.relative_to(folder), f'LD_LIBRARY_PATH="{libraries}" ')


def _write_launcher(path: Path, command: str | Path, environment: str = "") -> None:
    path.write_text(f'#!/bin/sh\nroot="${{0%/*}}/.."\n{environment}exec "$root"/{command} "$@"\n')
    path.chmod(0o755)


def _trim(folder: Path, patterns: list[str]) -> None:
    """Deletes what matches, and then each link that leads nowhere or out of the folder."""
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    for path in list(folder.rglob("*")):
        if path.is_symlink() and not (path.exists() and path.resolve().is_relative_to(folder.resolve())):
            path.unlink()


def strip(file: Path) -> None:
    """Cuts the symbol table and debug information off a 64-bit ELF file, as the host may have no `strip`.

    They lie after all that is loaded. The other sections keep their places, so a linker still takes the file.
    """
    with file.open("r+b") as elf:
        header = elf.read(64)
        segments_at, sections_at, segment_count, section_count, names_index = struct.unpack("<32x2Q8xH2x2H", header)
        elf.seek(segments_at)
        end = max(at + size for at, size in struct.iter_unpack("<8xQ16xQ16x", elf.read(56 * segment_count)))
        elf.seek(sections_at)
        sections = [elf.read(64) for _ in range(section_count)]
        names_at, names_size = struct.unpack_from("<2Q", sections[names_index], 24)
        elf.seek(names_at)
        names = elf.read(names_size)
        names += bytes(-(end + names_size) % 8)
        loaded = 2  # SHF_ALLOC
        kept = [section if section[8] & loaded else bytes(64) for section in sections]
        kept[names_index] = sections[names_index][:24] + struct.pack("<Q", end) + sections[names_index][32:]
        elf.seek(end)
        elf.write(names + b"".join(kept))
        elf.truncate()
        elf.seek(40)
        elf.write(struct.pack("<Q", end + len(names)))


def _precompile(python: Path, folder: Path) -> None:
    """Bazel changes files' times and cannot keep a cache beside them, so each import would compile again."""
    options = ["-qq", "-f", "--invalidation-mode=unchecked-hash", "-s", str(folder)]
    # The status is ignored: wheels hold templates and files for other Python versions.
    subprocess.run(
        [python / "bin/python3.11", "-sB", "-m", "compileall", *options, folder], env={"PYTHONHASHSEED": "0"}
    )


def run_main(main: Callable[[], object]) -> NoReturn:
    status = 0
    try:
        main()
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # The conda client's threads can crash an ordinary exit.


if __name__ == "__main__":
    run_main(lambda: print(package(sys.argv[1])))
