import subprocess
from pathlib import Path

import numpy as np

from arm.engines.firmware import qemu_command
from arm.engines.link import converse

U55_128 = 0x7  # The NPU's CONFIG register: 2**7 MACs.

command = qemu_command("cortex-m4", Path("firmware/application.elf"))
console = subprocess.run(command, capture_output=True, text=True, check=True).stderr
assert console.endswith("falling\nrising\n"), console

# QEMU has no NPU, so `converse` plays one with the simulator.
calls = [[(slope * np.arange(-8, 8)).astype(np.int8).tobytes()] for slope in (-8, 8)]
outputs = converse(qemu_command("cortex-m55", Path("firmware/npu_runner.elf")), calls, U55_128).outputs
assert [np.frombuffer(scores, np.int8).argmax() for (scores,) in outputs] == [0, 1], outputs
