import os

import torch

import arm

path = os.path.join(os.environ["TEST_TMPDIR"], "etrecord.bin")
arm.compile(torch.nn.Linear(16, 4), (torch.randn(16),), "ethos-u55-128").save(path)
assert os.path.getsize(path) and arm.EthosUPartitioner and arm.EthosUQuantizer and arm.VgfPartitioner
