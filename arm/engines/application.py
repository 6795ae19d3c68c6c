"""Runs your C on QEMU, with the simulator as its NPU: `application MODEL.pte MAIN.c [C compiler's flags]`.

The C file includes the program as "model.h", and defines arm_aot_main.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from arm.base.errors import ArmError, InputError
from arm.engines import embed, firmware
from arm.engines.link import Firmware
from arm.formats.header import write_header
from arm.formats.needs import needs

_LINKED_NPU = ("runner/link.cc", "ethos_u/simulated/linked_npu.cc")


def run(pte: bytes, source: Path, flags: Sequence[str] = ()) -> tuple[int, str]:
    """The firmware's exit status, and what it printed."""
    if reason := embed.refusal(pte):
        raise InputError(f"No firmware can be made of this program, as {reason}.")
    found = needs(pte)
    core = found.core or firmware.NPU_HOST
    with tempfile.TemporaryDirectory() as folder:
        main, elf = Path(folder, "main.o"), Path(folder, "main.elf")
        (stored := Path(folder, "model.pte")).write_bytes(pte)
        Path(folder, "model.h").write_text(write_header(pte, "model", stored))
        includes = (f"-I{folder}", f"-I{firmware.RUNTIME.parents[1]}")
        firmware.run_tool([*firmware.compiler_for(core), "-xc", "-Os", *includes, *flags, "-c", source, "-o", main])
        firmware.link(core, [*firmware.library_for(found), *_LINKED_NPU, *firmware.QEMU_BOARD], elf, main)
        with Firmware(firmware.qemu_command(core, elf), found.npu_config) as board:
            return board.finish(), board.console()


def main() -> None:
    try:
        if len(sys.argv) < 3:
            raise InputError("Usage: application MODEL.pte MAIN.c [C compiler's flags]")
        status, console = run(Path(sys.argv[1]).read_bytes(), Path(sys.argv[2]), sys.argv[3:])
    except (ArmError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    print(console)
    sys.exit(status)


if __name__ == "__main__":
    main()
