"""Flatbuffers to and from dicts, by a schema.

The generated classes of the executorch wheel cannot be imported without exir, which would double the time of a
compile. They also neither align vectors, share equal tables nor check bounds.
"""

import struct
from collections.abc import Mapping
from typing import Any

import flatbuffers

Table = dict[str, Any]

# The builder's name for each `struct` code.
_SCALARS = dict(zip("?bBiIqQd", ("Bool", "Int8", "Uint8", "Int32", "Uint32", "Int64", "Uint64", "Float64")))
_ALIGNMENTS = {"bytes": 4, "bytes16": 16, "bytes32": 32}


class Schema:
    """`tables` gives each table's leading fields as "name:type", and the first table is the root.

    A type is a `struct` code, str, bytes, bytes16 or bytes32 (aligned), a table, [type], or a union A|B whose value
    is a pair (table name, table). A missing scalar is 0, a missing vector is empty and a missing table is None.
    """

    def __init__(self, identifier: bytes, tables: Mapping[str, str]) -> None:
        self.identifier = identifier
        self.root = next(iter(tables))
        self.fields: dict[str, list[tuple[int, str, str]]] = {}
        for table, text in tables.items():
            slot, self.fields[table] = 0, []
            for name, kind in (field.split(":") for field in text.split()):
                slot += "|" in kind  # A union's tag takes the slot before it.
                self.fields[table].append((slot, name, kind))
                slot += 1

    def encode(self, root: Table) -> bytes:
        encoder = _Encoder(self)
        encoder.builder.Finish(encoder.add(self.root, root), self.identifier)
        return bytes(encoder.builder.Output())

    def decode(self, data: bytes) -> Table:
        """Raises ValueError if anything lies outside `data`."""
        return dict(_Decoder(self, data).follow(self.root, 0))


class _Encoder:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.builder = flatbuffers.Builder()
        self.written: dict[tuple[str, Any], int] = {}

    def add(self, kind: str, value: Any) -> Any:
        """A scalar as it is, or the offset of anything else. Equal things are written once."""
        if kind in _SCALARS:
            return value
        if kind.startswith("["):
            value = tuple(self.add(kind[1:-1], item) for item in value)
        elif kind in self.schema.fields:
            value = tuple(self._slots(kind, value))
        key = (kind, repr(value) if isinstance(value, tuple) else value)  # As text, -0.0 differs from 0.0.
        if key not in self.written:
            self.written[key] = self._write(kind, value)
        return self.written[key]

    def _slots(self, table: str, values: Table) -> list[tuple[int, str, Any]]:
        slots = []
        for slot, name, kind in self.schema.fields[table]:
            if (value := values.get(name)) is None:
                continue
            if "|" in kind:
                slots.append((slot - 1, "B", kind.split("|").index(value[0]) + 1))
                kind, value = value
            if kind not in _SCALARS or value or repr(value) == "-0.0":
                slots.append((slot, kind, self.add(kind, value)))
        return sorted(slots, key=lambda slot: -_width(slot[1]))

    def _write(self, kind: str, value: Any) -> Any:
        builder = self.builder
        if kind == "str":
            return builder.CreateString(value)
        if kind in _ALIGNMENTS:
            builder.Prep(_ALIGNMENTS[kind], len(value))
            return builder.CreateByteVector(value)
        if kind.startswith("["):
            builder.StartVector(_width(kind[1:-1]), len(value), _width(kind[1:-1]))
            for item in reversed(value):
                self._prepend(kind[1:-1], item)
            return builder.EndVector()
        builder.StartObject(max((slot + 1 for slot, _, _ in value), default=0))
        for slot, field_kind, field in value:
            self._prepend(field_kind, field)
            builder.Slot(slot)
        return builder.EndObject()

    def _prepend(self, kind: str, value: Any) -> None:
        getattr(self.builder, "Prepend" + _SCALARS.get(kind, "UOffsetTRelative"))(value)


class _Decoder:
    def __init__(self, schema: Schema, data: bytes) -> None:
        self.schema = schema
        self.data = data
        self.seen: dict[tuple[str, int], Any] = {}

    def follow(self, kind: str, at: int) -> Any:
        """The scalar at `at`, or what the offset there points to."""
        if kind in _SCALARS:
            return struct.unpack("<" + kind, self._bytes(at, _width(kind)))[0]
        key = (kind, at + self.follow("I", at))
        if key not in self.seen:
            self.seen[key] = self._table(*key) if kind in self.schema.fields else self._vector(*key)
        return self.seen[key]

    def _bytes(self, at: int, size: int) -> bytes:
        if at < 0 or at + size > len(self.data):
            raise ValueError("an offset points outside the file")
        return self.data[at : at + size]

    def _vector(self, kind: str, at: int) -> Any:
        count = self.follow("I", at)
        if kind == "str":
            return self._bytes(at + 4, count + 1)[:-1].decode()
        if kind in _ALIGNMENTS:
            return self._bytes(at + 4, count)
        item = kind[1:-1]
        self._bytes(at + 4, count * _width(item))
        return [self.follow(item, at + 4 + i * _width(item)) for i in range(count)]

    def _table(self, table: str, at: int) -> Table:
        vtable = at - self.follow("i", at)
        size = int.from_bytes(self._bytes(vtable, 2), "little")
        offsets = dict(enumerate(offset for (offset,) in struct.iter_unpack("<H", self._bytes(vtable, size & ~1)[4:])))
        values: Table = {}
        for slot, name, kind in self.schema.fields[table]:
            if not offsets.get(slot):
                values[name] = _default(kind)
            elif "|" in kind:
                tag = self.follow("B", at + offsets[slot - 1]) if offsets[slot - 1] else 0
                if (member := dict(enumerate(kind.split("|"), 1)).get(tag)) is None:
                    raise ValueError(f"{table}.{name} is of an unknown kind")
                values[name] = (member, self.follow(member, at + offsets[slot]))
            else:
                values[name] = self.follow(kind, at + offsets[slot])
        return values


def _width(kind: str) -> int:
    return struct.calcsize("<" + kind) if kind in _SCALARS else 4


def _default(kind: str) -> Any:
    if kind in _SCALARS:
        return struct.unpack_from("<" + kind, bytes(8))[0]
    if kind in _ALIGNMENTS:
        return b""
    return [] if kind.startswith("[") else "" if kind == "str" else None
