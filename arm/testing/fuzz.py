"""Fuzzes the loader and every kernel with libFuzzer, ASan and UBSan: `fuzz FOLDER [libFuzzer's flags]`. Needs Clang."""

import os
import shlex
import sys
from pathlib import Path

from arm.engines import firmware
from arm.engines import host_library as host
from arm.testing import runtime_programs as testing


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    testing.write_seeds(folder / "corpus")
    clang, *flags = shlex.split(os.environ.get("CXX", "clang++"))
    sanitizers = ("-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all")
    compiler = (firmware.tool(clang, "clang"), *firmware.FLAGS, "-O1", "-g", *sanitizers, *flags)
    compiled = firmware.objects(compiler, [*host.SOURCES, "fuzz/target.cc"])
    firmware.run_tool([*compiler, *compiled, "-o", folder / "fuzz"])
    os.chdir(folder)
    os.execv("fuzz", ["fuzz", "corpus", "-timeout=60", "-print_final_stats=1", *sys.argv[2:]])


if __name__ == "__main__":
    main()
