// The matrices that products read, and the two ways to copy one into a panel.
#pragma once

#include "call.h"

// The most rows that are located at once.
constexpr Index kMostRows = 64;

// A batch of matrices whose rows lie in memory in pieces of `piece` columns.
struct Source {
  Index rows, columns, piece;

  // Points `starts` at a run of floats in each of `count` rows. The run lies within one piece.
  // Where floats have to be made, row i gets those at `spare + i * round_up(length, kLanes)`.
  virtual void locate(Index batch, Index row, Index count, Index column, Index length,
                      const float** starts, float* spare) const = 0;

  // The memory that holds these rows, if that is one range.
  virtual std::pair<const char*, Index> range(Index /*batch*/, Index /*row*/,
                                              Index /*count*/) const {
    return {nullptr, 0};
  }

  Index run_from(Index column, Index end, Index longest) const {
    return least(least(end - column, longest), piece - column % piece);
  }
};

// Integer weights that stand for `(integer - zero) * scale`, with both given for each group of
// columns. Each step is rounded to the scale's type, as eager does.
struct Groups {
  Index size = 0;
  Input scales, zeros = {};

  Groups() = default;
  explicit Groups(Call& call) : size(call.number()) {
    if (size) scales = Input(call);
    if (size && call.number()) zeros = Input(call);
  }

  INLINE float zero(Index group) const { return zeros.data ? zeros.one(group) : 0; }
  INLINE Floats value(Floats integers, float zero, float scale) const {
    return rounded(scales.type, rounded(scales.type, integers - zero) * scale);
  }
};

template <Type kType>
APART void widen(const char* from, Index length, float* to) {
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes)
    save(to + i, load_as<kType>(from + i * bytes_of(kType)));
  if (i < length) save(to + i, load(kType, from, i, length - i));
}

struct Matrix final : Source {
  Input entries;
  Extent extent;
  Index stride, batch_stride = 0;
  Groups groups;

  Matrix(Input entries, Extent extent, Index width, Index stride)
      : entries(entries), extent(extent), stride(stride) {
    rows = extent.count, columns = piece = width;
  }

  APART explicit Matrix(Call& call)
      : entries(call),
        extent(call),
        stride(call.number()),
        batch_stride(call.number()),
        groups(call) {
    rows = extent.count, columns = piece = call.number();
  }

  const char* address(Index index) const { return entries.data + index * bytes_of(entries.type); }

  void locate(Index batch, Index row, Index count, Index column, Index length, const float** starts,
              float* spare) const override {
    Index places[kMostRows];
    extent.place(row, count, places);
    for (Index i = 0; i < count; i++, spare += round_up(length, kLanes)) {
      Index index = batch * batch_stride + places[i] * stride + column;
      starts[i] = entries.type == Type::kFloat32 ? (const float*)address(index) : spare;
      if (entries.type == Type::kBfloat16) widen<Type::kBfloat16>(address(index), length, spare);
      if (entries.type == Type::kFloat16) widen<Type::kFloat16>(address(index), length, spare);
      if (entries.type == Type::kInt8) widen<Type::kInt8>(address(index), length, spare);
      if (groups.size) dequantize(index, length, spare);
    }
  }

  std::pair<const char*, Index> range(Index batch, Index row, Index count) const override {
    if (extent.factors > 1 || row >= rows) return {nullptr, 0};
    Index bytes = least(count, rows - row) * stride * bytes_of(entries.type);
    return {address(batch * batch_stride + row * stride), bytes};
  }

 private:
  // Groups and runs both start at whole vectors.
  void dequantize(Index index, Index length, float* run) const {
    for (Index i = 0, group = index / groups.size; i < length; group++) {
      float zero = groups.zero(group), scale = groups.scales.one(group);
      for (Index end = least(length, (group + 1) * groups.size - index); i < end; i += kLanes)
        save(run + i, groups.value(load(run + i), zero, scale));
    }
  }
};

// A rectangle of one matrix of a Source.
struct Region {
  Index batch, row, rows, column, columns;
};

constexpr Index kLongestRun = 256;

// Copies the region's rows to `to`, `pitch` floats apart.
APART void copy_rows(const Source& source, Region at, float* to, Index pitch) {
  alignas(kCacheLine) float spare[kLanes * kLongestRun];
  const float* starts[kLanes];
  for (Index row = 0; row < at.rows; row += kLanes) {
    Index count = least(kLanes, at.rows - row);
    for (Index column = 0, length; column < at.columns; column += length) {
      length = source.run_from(at.column + column, at.column + at.columns, kLongestRun);
      source.locate(at.batch, at.row + row, count, at.column + column, length, starts, spare);
      const Index whole = length / kLanes * kLanes, left = length - whole;
      for (Index i = 0; i < count; i++) {
        const float* from = starts[i];
        float* own = to + (row + i) * pitch + column;
        for (Index j = 0; j < whole; j += kLanes) {
          // The columns to the right of a strip are the next to be copied.
          ask_for(from + j, 4 * at.columns);
          save(own + j, load(from + j));
        }
        if (left) save(own + whole, load(from + whole, left), left);
      }
    }
  }
}

// The order in which a product wants a source's columns. If they are stored as `outer` groups of
// `inner`, it wants `inner` groups of `outer`.
struct Order {
  Index outer = 1, inner = INT64_MAX;
};

// Copies the region's columns to `to`, `pitch` floats apart. Zeros fill up the last vector of each.
APART void copy_columns(const Source& source, Region at, float* to, Index pitch, Order order = {}) {
  alignas(kCacheLine) float spare[kLanes * kLongestRun];
  alignas(kCacheLine) static const float zeros[kLongestRun] = {};
  const float* starts[kLanes];
  for (Index row = 0; row < at.rows; row += kLanes) {
    Index count = least(kLanes, at.rows - row), group = 0, member = 0;
    for (Index column = 0, length; column < at.columns; column += length) {
      length = source.run_from(at.column + column, at.column + at.columns, kLongestRun);
      source.locate(at.batch, at.row + row, count, at.column + column, length, starts, spare);
      for (Index i = count; i < kLanes; i++) starts[i] = zeros;
      for (Index j = 0; j < length; j += kLanes) {
        Floats square[kLanes];
        if (j + kLanes <= length) {
          UNROLLED for (int i = 0; i < kLanes; i++) square[i] = load(starts[i] + j);
        } else {
          UNROLLED for (int i = 0; i < kLanes; i++) square[i] = load(starts[i] + j, length - j);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; i++) {
          if (j + i >= length) break;
          save(to + (member * order.outer + group) * pitch + row, square[i]);
          if (++member == order.inner) member = 0, group++;
        }
      }
    }
  }
}
