import subprocess
from pathlib import Path

import numpy as np

from arm.engines.firmware import qemu_command
from arm.engines.link import Runner

U55_128, U85_256 = 0x7, 0x2000_0118  # The NPU's CONFIG register: the product, and log2 of the MACs.

command = qemu_command("cortex-m4", Path("firmware/application.elf"))
console = subprocess.run(command, capture_output=True, text=True, check=True).stderr
assert console.endswith("falling\nrising\n"), console

# QEMU has no NPU, so `Runner` plays one with the simulator.
calls = [[(slope * np.arange(-8, 8)).astype(np.int8).tobytes()] for slope in (-8, 8)]
with Runner(qemu_command("cortex-m55", Path("firmware/npu_runner.elf")), U55_128) as runner:
    outputs = [runner.run("forward", inputs).outputs for inputs in calls]
assert [np.frombuffer(scores, np.int8).argmax() for (scores,) in outputs] == [0, 1], outputs

with Runner(qemu_command("cortex-m55", Path("firmware/u85_runner.elf")), U85_256) as runner:
    (means,) = runner.run("forward", [bytes([100]) * 128 + bytes([156]) * 128]).outputs
first, second = np.frombuffer(means, np.int8).reshape(2, -1)
assert len({*first}) == len({*second}) == 1 and first[0] > 0 > second[0], means
