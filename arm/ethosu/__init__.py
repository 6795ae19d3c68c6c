"""Lowering to an Ethos-U through exir."""

from arm.compat.compile_spec import EthosUCompileSpec, VelaExternalBlockPlacements
from arm.compat.partitioner import EthosUPartitioner

__all__ = ["EthosUCompileSpec", "EthosUPartitioner", "VelaExternalBlockPlacements"]
