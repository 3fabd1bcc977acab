// What happens to a kernel's sums while they are still in the cache: a list of elementwise steps,
// and the write to the result.
#pragma once

#include "blocks.h"
#include "functions.h"
#include "sources.h"

// Floats in scratch memory, in rows of whole vectors, and the part of the result that they are.
struct Tile {
  float* data;
  Index pitch, row, rows, column, columns;
};

class Ending {
 public:
  Ending(const Ending&) = delete;

  // `rows` says which rows of the result are real. Each has `width` entries.
  APART explicit Ending(Call& call)
      : rows(call), width(call.number()), type_(call.type()), data_(call.output()) {
    count_ = call.number();
    for (Index i = 0; i < count_; i++) {
      Step& step = steps_[i];
      step.kind = Kind(call.number()), step.shape = Shape(call.number());
      if (step.shape != Shape::kNumbers) {
        step.operand = Input(call);
      } else {
        step.first = call.real(), step.second = call.real();
      }
    }
    if (type_ != Type::kFloat32) return;
    if (ends_with(Kind::kClamp, Shape::kNumbers)) clamp_ = &steps_[--count_];
    if (ends_with(Kind::kAdd, Shape::kPerEntry))
      residual_ = (const float*)steps_[--count_].operand.data;
    if (ends_with(Kind::kAdd, Shape::kPerColumn))
      shift_ = (const float*)steps_[--count_].operand.data;
    if (ends_with(Kind::kMultiply, Shape::kPerColumn))
      scale_ = (const float*)steps_[--count_].operand.data;
  }

  APART void finish(Tile tile) const {
    for (Index end = tile.row + tile.rows; tile.row < end; tile.row += kMostRows) {
      tile.rows = least(kMostRows, end - tile.row);
      finish_few(tile);
      tile.data += kMostRows * tile.pitch;
    }
  }

  // Lists up to two addresses for each row of the tile, where `finish` will write and read.
  APART void announce(const Tile& tile, const char** addresses, Upcoming& upcoming) const {
    Index places[kMostRows], count = least(tile.rows, kMostRows), bytes = bytes_of(type_);
    rows.place(tile.row, count, places);
    const char* other = (const char*)residual_;
    for (Index i = 0; i < count_; i++)
      if (steps_[i].shape == Shape::kPerEntry && steps_[i].operand.type == type_)
        other = steps_[i].operand.data;
    upcoming.rows = addresses, upcoming.row_bytes = tile.columns * bytes;
    for (Index i = 0; i < count; i++) {
      Index offset = (places[i] * width + tile.column) * bytes;
      *addresses++ = data_ + offset;
      if (other) *addresses++ = other + offset;
    }
    upcoming.row_count = addresses - upcoming.rows;
  }

  // The same as `finish`, for a tile whose data has a line for each column of the result.
  APART void finish_transposed(const Tile& tile) const {
    constexpr Index kWidth = 64;
    alignas(kCacheLine) float turned[kMostRows * kWidth];
    for (Index column = 0; column < tile.columns; column += kWidth) {
      Index count = least(kWidth, tile.columns - column);
      Matrix lines = floats_at(tile.data + column * tile.pitch, count, tile.pitch);
      copy_columns(lines, {0, 0, count, 0, round_up(tile.rows, kLanes)}, turned, kWidth);
      finish({turned, kWidth, tile.row, tile.rows, tile.column + column, count});
    }
  }

  const Extent rows;
  const Index width;

 private:
  // Both are in the order of the enums in endings.py.
  enum class Kind {
    kAdd,
    kMultiply,
    kClamp,
    kGelu,
    kGeluTanh,
    kSilu,
    kToBfloat16,
    kToFloat16,
    kFromIntegers
  };
  enum class Shape { kNumbers, kPerColumn, kPerRow, kPerEntry };
  static constexpr Index kMostSteps = 16;

  struct Step {
    Kind kind;
    Shape shape;
    Input operand;
    float first, second;
  };

  bool ends_with(Kind kind, Shape shape) const {
    const Step& last = steps_[most(count_ - 1, 0)];
    return count_ && last.kind == kind && last.shape == shape &&
           (shape == Shape::kNumbers || last.operand.type == Type::kFloat32);
  }

  static Matrix floats_at(const float* data, Index count, Index pitch) {
    Input entries;
    entries.type = Type::kFloat32, entries.data = (const char*)data;
    return Matrix(entries, Extent(count), pitch, pitch);
  }

  void finish_few(const Tile& tile) const {
    Index places[kMostRows];
    rows.place(tile.row, tile.rows, places);
    for (Index i = 0; i < count_; i++) apply(steps_[i], tile, places);
    if (type_ == Type::kFloat32) {
      Index i = 0;
      for (; i + 4 * kLanes <= tile.columns; i += 4 * kLanes) write<4>(tile, places, i, kLanes);
      for (; i + kLanes <= tile.columns; i += kLanes) write<1>(tile, places, i, kLanes);
      if (i < tile.columns) write<1>(tile, places, i, tile.columns - i);
      return;
    }
    for (Index row = 0; row < tile.rows; row++) {
      const float* from = tile.data + row * tile.pitch;
      for (Index i = 0, start = places[row] * width + tile.column; i < tile.columns; i += kLanes)
        save(type_, data_, start + i, load(from + i), tile.columns - i);
    }
  }

  // A strip of vectors that each have `count` columns, from the tile's `first` column on.
  template <int kVectors>
  INLINE void write(Tile tile, const Index* places, Index first, Index count) const {
    const Index column = tile.column + first, apart = width;
    const float *residual = residual_, *from = tile.data + first;
    const bool scales = scale_, shifts = shift_, clamps = clamp_;
    const Floats low = spread(clamps ? clamp_->first : 0),
                 high = spread(clamps ? clamp_->second : 0);
    Floats scale[kVectors] = {}, shift[kVectors] = {};
    UNROLLED for (int v = 0; v < kVectors; v++) {
      if (scales) scale[v] = load(scale_ + column + v * kLanes, count);
      if (shifts) shift[v] = load(shift_ + column + v * kLanes, count);
    }
    float* to = (float*)data_;
    for (Index row = 0; row < tile.rows; row++, from += tile.pitch) {
      const Index start = places[row] * apart + column;
      Floats x[kVectors];
      auto each = [&](auto step) __attribute__((always_inline)) {
        UNROLLED for (int v = 0; v < kVectors; v++) step(x[v], v, start + v * kLanes);
      };
      each([&](Floats& y, int v, Index) { y = load(from + v * kLanes); });
      if (scales) each([&](Floats& y, int v, Index) { y *= scale[v]; });
      if (shifts) each([&](Floats& y, int v, Index) { y += shift[v]; });
      if (residual) each([&](Floats& y, int, Index at) { y += load(residual + at, count); });
      if (clamps) each([&](Floats& y, int, Index) { y = clamped(y, low, high); });
      each([&](Floats& y, int, Index at) { save(to + at, y, count); });
    }
  }

  template <class Function>
  static INLINE void map(Tile tile, Function function) {
    for (Index column = 0; column < tile.columns; column += kLanes)
      for (float *x = tile.data + column, *end = x + tile.rows * tile.pitch; x < end;
           x += tile.pitch)
        save(x, function(load(x)));
  }

  template <class Function>
  INLINE void combine(Step step, Tile tile, const Index* places, Function function) const {
    if (step.shape == Shape::kNumbers || step.shape == Shape::kPerColumn) {
      for (Index i = 0; i < tile.columns; i += kLanes) {
        Floats y = step.shape == Shape::kNumbers
                       ? spread(step.first)
                       : step.operand.at(tile.column + i, tile.columns - i);
        map({tile.data + i, tile.pitch, 0, tile.rows, 0, 1},
            [&](Floats x) { return function(x, y); });
      }
      return;
    }
    for (Index row = 0; row < tile.rows; row++) {
      float* x = tile.data + row * tile.pitch;
      if (step.shape == Shape::kPerRow) {
        Floats y = spread(step.operand.one(places[row]));
        for (Index i = 0; i < tile.columns; i += kLanes) save(x + i, function(load(x + i), y));
      } else {
        for (Index i = 0, start = places[row] * width + tile.column; i < tile.columns; i += kLanes)
          save(x + i, function(load(x + i), step.operand.at(start + i, tile.columns - i)));
      }
    }
  }

  void apply(const Step& step, const Tile& tile, const Index* places) const {
    switch (step.kind) {
      case Kind::kAdd:
        return combine(step, tile, places, [](Floats x, Floats y) { return x + y; });
      case Kind::kMultiply:
        return combine(step, tile, places, [](Floats x, Floats y) { return x * y; });
      case Kind::kClamp:
        return map(tile, [low = spread(step.first), high = spread(step.second)](Floats x) {
          return clamped(x, low, high);
        });
      case Kind::kGelu:
        return map(tile, [](Floats x) { return gelu(x); });
      case Kind::kGeluTanh:
        return map(tile, [](Floats x) { return gelu_tanh(x); });
      case Kind::kSilu:
        return map(tile, [](Floats x) { return silu(x); });
      case Kind::kToBfloat16:
        return map(tile, [](Floats x) { return rounded(Type::kBfloat16, x); });
      case Kind::kToFloat16:
        return map(tile, [](Floats x) { return rounded(Type::kFloat16, x); });
      case Kind::kFromIntegers:
        return map(tile, [](Floats x) { return to_floats((Ints)x); });
    }
  }

  Type type_;
  char* data_;
  Index count_;
  Step steps_[kMostSteps];
  // The commonest last steps, in their usual order, are done on the way out.
  const float *scale_ = nullptr, *shift_ = nullptr, *residual_ = nullptr;
  const Step* clamp_ = nullptr;
};
