#include "arm/runtime/flatbuffer.h"

namespace arm_aot {

bool FlatBuffer::require(bool condition, Status otherwise) {
  if (!condition && !status) status = otherwise;
  return !status;
}

bool FlatBuffer::require(bool condition) { return require(condition, ARM_AOT_CORRUPT); }

const uint8_t* FlatBuffer::span(uint32_t at, uint32_t size, uint32_t alignment) {
  require(at <= size_ && size <= size_ - at, ARM_AOT_TRUNCATED);
  return require((at & (alignment - 1)) == 0) ? data_ + at : nullptr;
}

uint32_t FlatBuffer::word(uint32_t at) {
  const uint8_t* where = span(at, 4, 4);
  return where ? load<uint32_t>(where) : 0;
}

bool FlatBuffer::has_identifier(const char (&identifier)[5]) const {
  return size_ >= 8 && __builtin_memcmp(data_ + 4, identifier, 4) == 0;
}

uint32_t FlatBuffer::field(uint32_t table, uint32_t index) {
  if (!table) return 0;
  const uint32_t vtable = table - word(table), entry = 4 + 2 * index;
  const uint8_t* where = span(vtable, 2, 2);
  if (!where || entry >= load<uint16_t>(where) || !span(vtable, entry + 2)) return 0;
  const uint32_t offset = load<uint16_t>(where + entry);
  return offset ? table + offset : 0;
}

uint32_t FlatBuffer::byte_field(uint32_t table, uint32_t index) {
  const uint32_t at = field(table, index);
  return at && span(at, 1) ? data_[at] : 0;
}

uint32_t FlatBuffer::word_field(uint32_t table, uint32_t index) {
  const uint32_t at = field(table, index);
  return at ? word(at) : 0;
}

uint32_t FlatBuffer::size_at(uint32_t at) {
  if (!at) return 0;
  const uint32_t size = word(at);
  return require(word(at + 4) == 0 && size <= kLargestSize) ? size : 0;
}

uint32_t FlatBuffer::child(uint32_t table, uint32_t index) {
  const uint32_t at = field(table, index);
  return at ? at + word(at) : 0;
}

uint32_t FlatBuffer::length(uint32_t vector) {
  if (!vector) return 0;
  const uint32_t count = word(vector);
  return span(vector + 4, count) ? count : 0;  // So no loop is longer than the file.
}

uint32_t FlatBuffer::element(uint32_t vector, uint32_t index, uint32_t element_size) {
  return require(index < length(vector)) ? vector + 4 + index * element_size : 0;
}

uint32_t FlatBuffer::word_in(uint32_t vector, uint32_t index) { return word(element(vector, index, 4)); }

uint32_t FlatBuffer::table_in(uint32_t vector, uint32_t index) {
  const uint32_t at = element(vector, index, 4);
  return at + word(at);
}

Buffer FlatBuffer::bytes(uint32_t vector, uint32_t alignment) {
  const uint32_t size = length(vector);
  const uint8_t* data = span(vector + 4, size, size ? alignment : 1);
  return {const_cast<uint8_t*>(data), data ? size : 0};
}

const char* FlatBuffer::text(uint32_t string) {
  if (!string) return "";
  const uint32_t size = length(string);
  const uint8_t* data = span(string + 4, size + 1);
  return data && require(data[size] == 0) ? reinterpret_cast<const char*>(data) : "";
}

uint32_t FlatBuffer::length(uint32_t table, uint32_t field) { return length(child(table, field)); }

uint32_t FlatBuffer::table_in(uint32_t table, uint32_t field, uint32_t index) {
  return table_in(child(table, field), index);
}

}  // namespace arm_aot
