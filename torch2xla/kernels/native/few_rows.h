// Products of a few rows, as in decoding. They take as long as reading the weight does, so nothing
// is packed, and each entry is widened as it is read.
#pragma once

#include "multiply.h"
#include "nibbles.h"

// Where the weight has a row for each output, and where it has one for each input.
constexpr Index kFewDots = kLanes * 7 / 4, kFewRows = 4;

// How far ahead of its reads a loop asks for memory.
constexpr Index kBytesAhead = 1024;

// Some rows of floats, and the outputs that they are to give. Rows of sums lie `pitch` apart.
struct FewRows {
  const float* x;
  Index rows, first, count;
  float* sums;
  Index pitch;
};

// For a weight with a row for each output, whose length is a whole number of vectors. A tile has
// `kRows` rows of x, and a row from each of `kParts` parts of the weight.
template <int kRows, int kParts, Type kType, bool kHasGroups>
INLINE void dot_tiles(const FewRows& few, const Matrix& weight) {
  constexpr Index kBytes = bytes_of(kType);
  const auto [x, rows, first, count, sums, pitch] = few;
  const Index depth = weight.columns, group = kHasGroups ? weight.groups.size : depth;
  const Groups groups = weight.groups;
  // The tiles of one row of the weight take turns to ask for the next.
  const Index share = kRows == 1 ? kLanes * kBytes : parts(kLanes * kBytes, parts(rows, kRows));
  const Index each = parts(count, kParts);
  for (Index i = 0; i < kBytesAhead; i += kCacheLine)
    for (Index n = 0; n < count; n += each) ask_for(weight.address((first + n) * depth), i);
  for (Index n = 0; n < each; n++) {
    const char* lines[kParts];
    auto line_of = [&, count = count](int part) { return least(n + part * each, count - 1); };
    UNROLLED for (int i = 0; i < kParts; i++) lines[i] =
        weight.address((first + line_of(i)) * depth);
    Index ahead = kRows == 1 ? kBytesAhead : depth * kBytes;
    for (Index row = 0; row < rows; row += kRows) {
      Floats tile[kRows][kParts];
      UNROLLED for (int r = 0; r < kRows; r++) {
        UNROLLED for (int i = 0; i < kParts; i++) tile[r][i] = Floats{};
      }
      const float* own = x + row * depth;
      for (Index k = 0, g = 0; k < depth; g++) {
        float zeros[kParts] = {}, scales[kParts] = {};
        for (int i = 0; kHasGroups && i < kParts; i++) {
          Index at = (first + line_of(i)) * (depth / group) + g;
          zeros[i] = groups.zero(at), scales[i] = groups.scales.one(at);
        }
        for (Index end = k + group; k < end; k += kLanes, ahead += share) {
          if (ahead % kCacheLine < share) {
            UNROLLED for (int i = 0; i < kParts; i++) ask_for<kRows == 1>(lines[i], ahead);
          }
          UNROLLED for (int i = 0; i < kParts; i++) {
            Floats entries = load_as<kType>(lines[i] + k * kBytes);
            if (kHasGroups) entries = groups.value(entries, zeros[i], scales[i]);
            UNROLLED for (int r = 0; r < kRows; r++) {
              tile[r][i] = multiply_add(entries, load(own + r * depth + k), tile[r][i]);
            }
          }
        }
      }
      UNROLLED for (int i = 0; i < kParts; i++) {
        float* to = sums + row * pitch + line_of(i);
        if constexpr (kRows == 1) {
          *to = total(tile[0][i]);
        } else {
          Floats four = totals(tile[0][i], tile[1][i], tile[2][i], tile[3][i]);
          UNROLLED for (int r = 0; r < kRows; r++) to[r * pitch] = four[r];
        }
      }
    }
  }
}

template <Type kType, bool kHasGroups = false>
APART void dot_rows(const FewRows& few, const Matrix& weight) {
  if (few.rows == 1) return dot_tiles<1, kStreams, kType, kHasGroups>(few, weight);
  dot_tiles<kFewRows, kRegisters == 32 ? 6 : 3, kType, kHasGroups>(few, weight);
}

// For a weight with a row for each input.
template <Type kType>
APART void add_rows(const FewRows& few, const Matrix& weight) {
  constexpr Index kBytes = bytes_of(kType);
  const Index apart = weight.stride * kBytes, count = few.count;
  memset(few.sums, 0, 4 * few.rows * few.pitch);
  for (Index k = 0; k < weight.rows; k += kStreams) {
    for (Index row = 0; row < few.rows; row++) {
      const char* lines = weight.address(k * weight.stride + few.first);
      float* sums = few.sums + row * few.pitch;
      Floats x[kStreams];
      UNROLLED for (int i = 0; i < kStreams; i++) x[i] = spread(few.x[row * weight.rows + k + i]);
      for (Index n = 0; n < count; n += kLanes, lines += kLanes * kBytes) {
        Floats sum = {};
        UNROLLED for (int i = 0; i < kStreams; i++) {
          ask_for(lines, (kStreams + i) * apart);
          sum = multiply_add(load_as<kType>(lines + i * apart), x[i], sum);
        }
        save(sums + n, load(sums + n) + sum);
      }
    }
  }
}

// Each group's scale and offset are applied to its sums, and not to each weight.
APART void add_nibbles(const FewRows& few, const Nibbles& weight) {
  for (Index n = 0; n < few.count; n += Nibbles::kBlock) {
    for (Index row = 0; row < few.rows; row++) {
      const float* x = few.x + row * weight.rows;
      Floats sums[4] = {};
      for (Index k = 0; k < weight.rows; k += weight.group) {
        const Nibbles::Reader reader(weight, k, few.first + n);
        Floats inputs = {}, parts[2][4] = {};
        for (Index i = k; i < k + weight.group; i += kLanes) inputs += load(x + i);
        const float sum = total(inputs);
        if (sum - sum != 0) {  // an infinity times the offset could cancel the rest
          for (Index i = k; i < k + weight.group; i++) {
            UNROLLED for (int v = 0; v < 4; v++) sums[v] += reader.at(i, v) * x[i];
          }
          continue;
        }
        for (Index i = k; i < k + weight.group; i += 2) {
          ask_for<true>(reader.bytes, 2 * (i * kLanes + kBytesAhead));
          UNROLLED for (int j = 0; j < 8; j++) {
            Floats& part = parts[j / 4][j % 4];
            part = multiply_add(reader.level(i + j / 4, j % 4), spread(x[i + j / 4]), part);
          }
        }
        UNROLLED for (int v = 0; v < 4; v++) {
          sums[v] += (parts[0][v] + parts[1][v]) * reader.scales[v] + sum * reader.offsets[v];
        }
      }
      UNROLLED for (int v = 0; v < 4; v++)
          save(few.sums + row * few.pitch + n + v * kLanes, sums[v]);
    }
  }
}

using RowsByWeight = void (*)(const FewRows&, const Matrix&);

// None, unless the loops above can take this weight.
inline RowsByWeight loop_for(const Matrix& weight, bool is_transposed) {
  constexpr RowsByWeight kDots[] = {dot_rows<Type::kFloat32>, dot_rows<Type::kBfloat16>,
                                    dot_rows<Type::kFloat16>, dot_rows<Type::kInt8>};
  constexpr RowsByWeight kAdds[] = {add_rows<Type::kFloat32>, add_rows<Type::kBfloat16>,
                                    add_rows<Type::kFloat16>, nullptr};
  if (weight.columns % kLanes || weight.extent.factors > 1) return nullptr;
  if (is_transposed) return weight.rows % kStreams ? nullptr : kAdds[int(weight.entries.type)];
  return weight.groups.size ? dot_rows<Type::kInt8, true> : kDots[int(weight.entries.type)];
}

// `rows_by(few, part)` multiplies by one of the weights. A job has `strip` outputs.
template <class RowsBy>
void multiply_few(const Product& product, const Pool& pool, Index strip, const RowsBy& rows_by) {
  const Index rows = product.left.size(), depth = product.left.depth();
  Index count = 0;
  for (Index i = 0; i < product.count; i++) count += parts(product.right[i].size(), strip);
  // Reading an entry takes about as long as this many multiply-adds.
  constexpr double kPerEntry = 16;
  parallel(pool, pool.threads_for(kPerEntry * count * strip * depth), count, [&](Jobs& jobs) {
    float *x, *sums;
    const Index whole = round_up(rows, kFewRows);  // the rest of a tile is computed, and dropped
    Scratch::divide({{&x, whole * depth}, {&sums, whole * strip}});
    copy_rows(*product.left.source, {0, 0, rows, 0, depth}, x, depth);
    for (; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current * strip, part = 0;
      while (first >= product.right[part].size())
        first -= round_up(product.right[part++].size(), strip);
      Index outputs = least(strip, product.right[part].size() - first);
      rows_by({x, rows, first, outputs, sums, strip}, part);
      product.endings[part]->finish({sums, strip, 0, rows, first, outputs});
    }
  });
}
