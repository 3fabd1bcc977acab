// A kernel's arguments. It reads them in the order in which calls.py has listed them.
#pragma once

#include "threads.h"

class Call {
 public:
  Call(const int64_t* numbers, char* const* inputs, char* const* outputs, Pool pool)
      : pool(pool), numbers_(numbers), inputs_(inputs), outputs_(outputs) {}

  Index number() { return *numbers_++; }
  float real() { return read<double>(numbers_++); }
  Type type() { return Type(number()); }
  const char* input() { return *inputs_++; }
  char* output() { return *outputs_++; }

  // A size that padding may have left to run time.
  Index size() {
    Index fixed = number();
    return fixed >= 0 ? fixed : read<int64_t>(input());
  }

  const Pool pool;

 private:
  const int64_t* numbers_;
  char* const* inputs_;
  char* const* outputs_;
};

// An array of floats or small integers.
struct Input {
  Type type;
  const char* data;

  Input() = default;
  explicit Input(Call& call) : type(call.type()), data(call.input()) {}
  INLINE Floats at(Index index, Index count) const { return load(type, data, index, count); }
  INLINE float one(Index index) const { return load_one(type, data, index); }
};

// A dimension that may be padded, as a list of factors that each have their real entries first.
// Kernels count the real entries alone.
struct Extent {
  static constexpr Index kMostFactors = 16;
  Index factors = 1, padded[kMostFactors], real[kMostFactors], count = 1;

  explicit Extent(Index size) : count(size) { padded[0] = real[0] = size; }

  APART explicit Extent(Call& call) : factors(call.number()) {
    for (Index i = 0; i < factors; i++) {
      padded[i] = call.number();
      real[i] = least(call.size(), padded[i]);
      count *= real[i];
    }
  }

  // Where each of `n` real entries lies, from the `first` on.
  APART void place(Index first, Index n, Index* places) const {
    if (factors == 1) {
      for (Index i = 0; i < n; i++) places[i] = first + i;
      return;
    }
    for (Index i = 0, run = real[factors - 1]; i < n;) {
      Index rest = first + i, start = 0, step = 1;
      for (Index f = factors - 1; f > 0; step *= padded[f], rest /= real[f--])
        start += rest % real[f] * step;
      start += rest * step;
      for (Index end = least(n, i + run - (first + i) % run); i < end;) places[i++] = start++;
    }
  }

  Index place(Index entry) const {
    place(entry, 1, &entry);
    return entry;
  }
};
