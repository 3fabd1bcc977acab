// 4-bit weights, as torch packs them on x86. The outputs come in blocks of four vectors, and a
// block has a row of bytes for each input. A byte holds an output of the block's first half, and
// above it one of the second half.
#pragma once

#include "sources.h"

// With a row for each input, and a column for each output.
struct Nibbles final : Source {
  static constexpr Index kBlock = 4 * kLanes;
  const char* data;
  // For each group of inputs and each output, a scale and then an offset.
  Input factors;
  Index group;

  explicit Nibbles(Call& call) : data(call.input()), factors(call), group(call.number()) {
    rows = call.number(), columns = call.number(), piece = kBlock;
  }

  // The weights of one block of outputs, for the group that an input is in.
  struct Reader {
    Floats scales[4], offsets[4];
    const char* bytes;

    INLINE Reader(const Nibbles& weight, Index row, Index column)
        : bytes(weight.data + column * weight.rows / 2) {
      Index start = 2 * (row / weight.group * weight.columns + column);
      // The next block's lie beside these.
      for (Index i = 0, bytes = bytes_of(weight.factors.type); i < 2 * kBlock * bytes;
           i += kCacheLine)
        ask_for(weight.factors.data, (start + 2 * kBlock) * bytes + i);
      UNROLLED for (int v = 0; v < 4; v++) {
        Floats a = weight.factors.at(start + 2 * v * kLanes, kLanes);
        Floats b = weight.factors.at(start + (2 * v + 1) * kLanes, kLanes);
        scales[v] = shuffle(a, b, [](int i) { return 2 * i; });
        offsets[v] = shuffle(a, b, [](int i) { return 2 * i + 1; });
      }
    }

    // From -8 to 7.
    INLINE Floats level(Index row, int v) const {
      Ints pairs = load_integers<Type::kUint8>(bytes + (2 * row + v % 2) * kLanes);
#if defined(HAS_AVX512)
      return _mm512_permutexvar_ps((__m512i)(v < 2 ? pairs : pairs >> 4),
                                   to_floats(lane_numbers() - 8));
#else
      return to_floats((v < 2 ? pairs & 15 : pairs >> 4) - 8);
#endif
    }

    INLINE Floats at(Index row, int v) const {
      return multiply_add(level(row, v), scales[v], offsets[v]);
    }
  };

  void locate(Index, Index row, Index count, Index column, Index length, const float** starts,
              float* spare) const override {
    for (Index i = 0; i < count;) {
      Reader reader(*this, row + i, column / kBlock * kBlock);
      for (Index end = least(count, i + group - (row + i) % group); i < end; i++) {
        Floats block[4];
        UNROLLED for (int v = 0; v < 4; v++) block[v] = reader.at(row + i, v);
        float* to = spare + i * length;
        for (Index j = 0; j < length; j += kLanes)
          save(to + j, block[(column % kBlock + j) / kLanes]);
        starts[i] = to;
      }
    }
  }
};
