"""Every case, by name."""

from arm.testing.cases import elementwise, indexing, layers, movement, reductions, signals, windows

_TABLES = (elementwise, indexing, layers, movement, reductions, signals, windows)
CASES = {case.name: case for table in _TABLES for case in table.CASES}
assert len(CASES) == sum(len(table.CASES) for table in _TABLES), "two cases have one name"
