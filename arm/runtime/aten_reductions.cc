// Reductions over any axes, and the operators that work along one: softmax, norms, sums so far and choices.
#include "arm/runtime/maths.h"
#include "arm/runtime/vectors.h"

namespace arm_aot::aten {
namespace {

// The axes are the call's first `count` numbers, or all if there are none. It starts from the first element if
// `start` is kNone, so the function must then not mind meeting that one twice.
Status reduce(const Call& call, uint32_t count, int32_t start, Reals* reals, Integers* integers) {
  const Array input = call[0], output = call.last();
  uint32_t reduced = count ? 0 : ~0u;
  for (uint32_t i = 0; i < count; ++i) reduced |= 1 << input.axis(call.numbers[i]);
  Rows rows(input), firsts(input);
  Cursor& total = rows.add(output);
  for (uint32_t axis = kMaxAxes, step = 1; axis--; step *= firsts.shape[axis]) {
    if (reduced >> axis & 1) firsts.shape[axis] = 1;
    total.steps[axis] = reduced >> axis & 1 ? 0 : step;
  }
  rows.add(output) = firsts.add(output) = total;
  rows.add(input), firsts.add(input);
  if (start != kNone) {
    for (uint32_t i = call.is_trial ? 0 : output.count(); i--;) output.set_real(i, start);
  } else if (const Status status = copy(call, firsts)) {
    return status;
  }
  return apply(call, rows, reals, integers);
}

uint32_t listed(const Call& call) { return call.numbers[kMaxAxes]; }

// The input as lines along one axis, whose elements are `inner` apart. Without an axis it is one line.
struct Lines {
  uint32_t count = 1, length, inner = 1;

  Lines(const Array& input, int32_t dim) : length(input.count()) {
    if (dim == kNone) return;
    const uint32_t axis = input.axis(dim);
    count = length / input[axis], length = input[axis], inner = input.count(axis + 1);
  }
  uint32_t start(uint32_t line, uint32_t line_length) const {
    return line / inner * line_length * inner + line % inner;
  }
};

// One line, and which of two of its elements is chosen first. A NaN is the greatest, unless it always wins.
struct Order {
  Array input;
  uint32_t start, step;
  bool largest, nan_wins;

  int64_t key(uint32_t place) const {
    if (input.dtype != ARM_AOT_FLOAT32) return input.integer(start + place * step) ^ (largest ? 0 : -1);
    const int32_t bits = load<int32_t>(input.floats() + start + place * step), size = bits & INT32_MAX;
    if (size > 0x7F800000) return largest || nan_wins ? INT32_MAX : INT32_MIN;
    return (bits < 0) == largest ? -size : size;
  }
  bool precedes(uint32_t a, uint32_t b) const {
    const int64_t first = key(a), second = key(b);
    return first > second || (first == second && a < b);
  }
};

// The places of each line's `count` first elements, and those elements if `values` has data. The places are a heap
// with the worst on top until they are sorted, so it needs no other memory.
Status choose(const Call& call, int32_t dim, uint32_t count, bool largest, bool nan_wins, const Array& values) {
  const Array input = call[0], places = call.last();
  const Lines lines(input, dim);
  if (call.is_trial) {
    const bool fits = count && count <= lines.length && places.count() == lines.count * count;
    const bool takes_values = !values.data || (values.count() == places.count() && values.dtype == input.dtype);
    return verdict(fits && takes_values && places.dtype == ARM_AOT_INT64);
  }
  for (uint32_t line = 0; line < lines.count; ++line) {
    const Order order{input, lines.start(line, lines.length), lines.inner, largest, nan_wins};
    const uint32_t first = lines.start(line, count);
    const auto heap = [&](uint32_t i) -> int64_t& {
      return static_cast<int64_t*>(places.data)[first + i * lines.inner];
    };
    const auto sink = [&](uint32_t place, uint32_t at, uint32_t size) {
      for (uint32_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && order.precedes(heap(child), heap(child + 1));
        if (order.precedes(heap(child), place)) break;
        heap(at) = heap(child);
      }
      heap(at) = place;
    };
    for (uint32_t i = count; i--;) sink(i, i, count);
    int64_t worst = order.key(heap(0));
    for (uint32_t place = count; place < lines.length; ++place) {
      if (order.key(place) > worst) sink(place, 0, count), worst = order.key(heap(0));
    }
    for (uint32_t size = count; --size;) {
      const uint32_t place = heap(size);
      heap(size) = heap(0);
      sink(place, 0, size);
    }
    for (uint32_t i = 0; i < count && values.data; ++i) {
      const uint32_t place = uint32_t(heap(i)) % lines.length;  // A damaged file may lay the outputs over each other.
      __builtin_memmove(values.at(first + i * lines.inner), input.at(order.start + place * lines.inner),
                        element_size(input.dtype));
    }
  }
  return ARM_AOT_OK;
}

Status normalize_exponentials(const Call& call, bool takes_log) {
  const Lines lines(call[0], call.numbers[0]);
  if (call.is_trial) return verdict(call[0].count() == call.last().count());
  const uint32_t step = lines.inner, end = lines.length * step;
  for (uint32_t line = 0; line < lines.count; ++line) {
    const float* const x = call[0].floats() + lines.start(line, lines.length);
    float *const y = call.last().floats() + lines.start(line, lines.length), top = *x, total = 0;
    for (uint32_t i = 0; i < end; i += step) top = x[i] > top ? x[i] : top;
    for (uint32_t i = 0; i < end; i += step) y[i] = x[i] - top;
    if (step == 1) vectors::exp(y, y, y, y, end);
    for (uint32_t i = 0; i < end && step > 1; i += step) vectors::exp(y + i, y + i, y, y, 1);
    for (uint32_t i = 0; i < end; i += step) total += y[i];
    total = takes_log ? maths::log(total) : 1 / total;
    for (uint32_t i = 0; i < end; i += step) y[i] = takes_log ? x[i] - top - total : y[i] * total;
  }
  return ARM_AOT_OK;
}

}  // namespace

Status sum(const Call& call) {
  return reduce(call, listed(call), 0, vectors::add,
                [](int64_t x, int64_t y, int64_t) -> int64_t { return uint64_t(x) + y; });
}

Status mean(const Call& call) {
  const Status status = reduce(call, listed(call), 0, vectors::add, nullptr);
  const Array output = call.last();
  const float terms = call[0].count() / output.count();
  for (uint32_t i = call.is_trial ? 0 : output.count(); i--;) output.floats()[i] /= terms;
  return status;
}

Status product(const Call& call) {
  return reduce(call, 1, 1, vectors::multiply,
                [](int64_t x, int64_t y, int64_t) -> int64_t { return uint64_t(x) * y; });
}

Status amax(const Call& call) {
  return reduce(call, listed(call), kNone, vectors::maximum,
                [](int64_t x, int64_t y, int64_t) { return x > y ? x : y; });
}

Status amin(const Call& call) {
  return reduce(call, listed(call), kNone, vectors::minimum,
                [](int64_t x, int64_t y, int64_t) { return x < y ? x : y; });
}

Status argmax(const Call& call) { return choose(call, call.numbers[0], 1, true, true, {}); }
Status argmin(const Call& call) { return choose(call, call.numbers[0], 1, false, true, {}); }
Status max_along(const Call& call) { return choose(call, call.numbers[0], 1, true, true, call[1]); }
Status min_along(const Call& call) { return choose(call, call.numbers[0], 1, false, true, call[1]); }

// (count, axis, largest)
Status top_k(const Call& call) {
  return choose(call, call.numbers[1], call.numbers[0], call.numbers[2], false, call[1]);
}

Status softmax(const Call& call) { return normalize_exponentials(call, false); }
Status log_softmax(const Call& call) { return normalize_exponentials(call, true); }

Status cumulative_sum(const Call& call) {
  const Array input = call[0], output = call.last();
  const Lines lines(input, call.numbers[0]);
  if (call.is_trial) return verdict(input.count() == output.count());
  for (uint32_t line = 0; line < lines.count; ++line) {
    uint64_t whole = 0;
    float real = 0;
    for (uint32_t i = 0, at = lines.start(line, lines.length); i < lines.length; ++i, at += lines.inner) {
      input.is_real() ? output.set_real(at, real += input.real(at))
                      : output.set_integer(at, whole += input.integer(at));
    }
  }
  return ARM_AOT_OK;
}

// (input, gains, offsets, epsilon) -> (output, means, reciprocals of the deviations)
Status layer_norm(const Call& call) {
  const uint32_t lines = call[4].count(), length = call[0].count() / lines;
  const float *x = call[0].floats(), *const gains = call[1].floats(), *const offsets = call[2].floats();
  float* y = call[3].floats();
  if (call.is_trial) {
    return verdict(length && call[3].count() == lines * length && call[5].count() == lines &&
                   (!gains || call[1].count() == length) && (!offsets || call[2].count() == length));
  }
  for (uint32_t line = 0; line < lines; ++line, x += length, y += length) {
    float shift = 0, squares = 0;
    for (uint32_t i = 0; i < length; ++i) shift += x[i] - *x;  // An offset that they share then costs no precision.
    const float mean = call[4].floats()[line] = *x + shift / length;
    for (uint32_t i = 0; i < length; ++i) y[i] = x[i] - mean, squares += y[i] * y[i];
    const float scale = call[5].floats()[line] = 1 / maths::sqrt(squares / length + load<float>(call.numbers));
    for (uint32_t i = 0; i < length; ++i) y[i] *= scale;
    if (gains) vectors::multiply(y, y, gains, y, length);
    if (offsets) vectors::add(y, y, offsets, y, length);
  }
  return ARM_AOT_OK;
}

}  // namespace arm_aot::aten
