// Products of a few rows, as in decoding. They take as long as reading the weight does, so nothing
// is packed, and each entry is widened as it is read.
#pragma once

#include "multiply.h"
#include "nibbles.h"

constexpr Index kFewRows = 4;

// How far ahead of its reads a loop asks for memory.
constexpr Index kBytesAhead = 512;

// For a weight with a row for each output, whose length is a whole number of vectors.
template <Type kType, bool kHasGroups = false>
APART void dot_rows(const float* x, const Matrix& weight, Index first, Index count, float* sums) {
  constexpr Index kBytes = bytes_of(kType);
  const Index depth = weight.columns, group = kHasGroups ? weight.groups.size : depth;
  const Groups groups = weight.groups;
  for (Index n = 0, each = parts(count, kStreams); n < each; n++) {
    Floats parts[kStreams] = {};
    const char* rows[kStreams];
    auto row_of = [&](int stream) { return least(n + stream * each, count - 1); };
    UNROLLED for (int i = 0; i < kStreams; i++) rows[i] = weight.address((first + row_of(i)) * depth);
    for (Index k = 0, g = 0, per_row = depth / group; k < depth; g++) {
      float zeros[kStreams] = {}, scales[kStreams] = {};
      for (int i = 0; kHasGroups && i < kStreams; i++) {
        Index at = (first + row_of(i)) * per_row + g;
        zeros[i] = groups.zero(at), scales[i] = groups.scales.one(at);
      }
      for (Index end = k + group; k < end; k += kLanes) {
        if (k * kBytes % kCacheLine == 0) {
          UNROLLED for (int i = 0; i < kStreams; i++) ask_for(rows[i], k * kBytes + kBytesAhead);
        }
        UNROLLED for (int i = 0; i < kStreams; i++) {
          Floats entries = load_as<kType>(rows[i] + k * kBytes);
          if (kHasGroups) entries = groups.value(entries, zeros[i], scales[i]);
          parts[i] = multiply_add(entries, load(x + k), parts[i]);
        }
      }
    }
    UNROLLED for (int i = 0; i < kStreams; i++) sums[row_of(i)] = total(parts[i]);
  }
}

// For a weight with a row for each input.
template <Type kType>
APART void add_rows(const float* x, const Matrix& weight, Index first, Index count, float* sums) {
  constexpr Index kAtOnce = kStreams, kBytes = bytes_of(kType);
  const Index apart = weight.stride * kBytes;
  memset(sums, 0, 4 * count);
  for (Index k = 0; k < weight.rows; k += kAtOnce) {
    const char* rows = weight.address(k * weight.stride + first);
    for (Index n = 0; n < count; n += kLanes, rows += kLanes * kBytes) {
      Floats sum = {};
      UNROLLED for (int i = 0; i < kAtOnce; i++) {
        ask_for(rows, (kAtOnce + i) * apart);
        sum = multiply_add(load_as<kType>(rows + i * apart), spread(x[k + i]), sum);
      }
      save(sums + n, load(sums + n) + sum);
    }
  }
}

APART void add_nibbles(const float* x, const Nibbles& weight, Index first, Index count, float* sums) {
  for (Index n = 0; n < count; n += Nibbles::kBlock) {
    Floats parts[4] = {};
    for (Index k = 0; k < weight.rows;) {
      Nibbles::Reader reader(weight, k, first + n);
      for (Index end = k + weight.group; k < end; k++) {
        ask_for(reader.bytes, 2 * k * kLanes + kStreams * kBytesAhead);
        UNROLLED for (int v = 0; v < 4; v++) {
          parts[v] = multiply_add(reader.at(k, v), spread(x[k]), parts[v]);
        }
      }
    }
    UNROLLED for (int v = 0; v < 4; v++) save(sums + n + v * kLanes, parts[v]);
  }
}

using RowByWeight = void (*)(const float* x, const Matrix& weight, Index, Index, float* sums);

// None, unless the loops above can take this weight.
inline RowByWeight loop_for(const Matrix& weight, bool is_transposed) {
  constexpr RowByWeight kDots[] = {dot_rows<Type::kFloat32>, dot_rows<Type::kBfloat16>,
                                   dot_rows<Type::kFloat16>, dot_rows<Type::kInt8>};
  constexpr RowByWeight kAdds[] = {add_rows<Type::kFloat32>, add_rows<Type::kBfloat16>,
                                   add_rows<Type::kFloat16>, nullptr};
  if (weight.columns % kLanes || weight.extent.factors > 1) return nullptr;
  if (is_transposed) return weight.rows % kStreams ? nullptr : kAdds[int(weight.entries.type)];
  return weight.groups.size ? dot_rows<Type::kInt8, true> : kDots[int(weight.entries.type)];
}

// `row_by(x, part, first, count, sums)` multiplies one row by `count` outputs of a weight. A job
// has `strip` outputs.
template <class RowBy>
void multiply_few(const Product& product, const Pool& pool, Index strip, const RowBy& row_by) {
  const Index rows = product.left.size(), depth = product.left.depth();
  Index count = 0;
  for (Index i = 0; i < product.count; i++) count += parts(product.right[i].size(), strip);
  // Reading an entry takes about as long as this many multiply-adds.
  constexpr double kPerEntry = 16;
  parallel(pool, pool.threads_for(kPerEntry * count * strip * depth), count, [&](Jobs& jobs) {
    float *x, *sums;
    Scratch::divide({{&x, rows * depth}, {&sums, rows * strip}});
    copy_rows(*product.left.source, {0, 0, rows, 0, depth}, x, depth);
    for (; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current * strip, part = 0;
      while (first >= product.right[part].size()) first -= round_up(product.right[part++].size(), strip);
      Index outputs = least(strip, product.right[part].size() - first);
      for (Index i = 0; i < rows; i++) row_by(x + i * depth, part, first, outputs, sums + i * strip);
      product.endings[part]->finish({sums, strip, 0, rows, first, outputs});
    }
  });
}
