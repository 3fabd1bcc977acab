// The inner loops of every product: sums[line][lane] = sum over k of line[k] * panel[k][lane].
//
// The entries of the lines are read one at a time, so they can stay wherever they lie. The panel is
// read a vector at a time, from a packed copy.
#pragma once

#include "vectors.h"

// The most vectors across a panel, such that a tile's sums stay in registers.
constexpr Index kWidest = kRegisters == 32 ? 4 : 3, kPanel = kWidest * kLanes;

// Memory that is needed soon. Asking for a little at a time lets it arrive behind the arithmetic.
struct Upcoming {
  // The next lines. Each step of a block moves on by so many bytes.
  const void* start = nullptr;
  Index offset = 0, step = 0;
  // Blocks that are bound by memory take the lines in kStreams parts, which lie this far apart.
  Index apart = 0;
  // The rows that the ending will touch, each of so many bytes.
  const char* const* rows = nullptr;
  Index row_count = 0, row_bytes = 0;

  INLINE void ask_for_rows(Index count) {
    for (count = least(count, row_count), row_count -= count; count > 0; count--, rows++)
      for (Index i = 0; i < row_bytes; i += kCacheLine) ask_for(*rows, i);
  }
};

struct Block {
  // Each line comes in `pieces` of `length` entries, which lie `step` floats apart.
  // Piece p of line i begins at starts[p * lines + i].
  const float* const* starts;
  Index lines, pieces, length, step;
  const float* panel;
  Index vectors, panel_pitch;
  float* sums;
  Index sums_pitch;
  // Whether to add to the sums that are there.
  bool adds;
};

struct FloatSums {
  static INLINE Floats add(Floats a, Floats b) { return a + b; }
  static INLINE Floats add_product(Floats sum, Floats lanes, const float* entry) {
    return multiply_add(spread(read<float>(entry)), lanes, sum);
  }
};

template <class Sums, int kLines, int kVectors>
APART void multiply_tile(const Block& block, Index first, Upcoming& upcoming) {
  Floats sums[kLines][kVectors];
  UNROLLED for (int i = 0; i < kLines; i++) {
    UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = Floats{};
  }
  const float *panel = block.panel, *lines[kLines];
  const Index count = block.lines - first, step = block.step, pitch = block.panel_pitch;
  const void* next = upcoming.start;
  Index offset = upcoming.offset, forward = upcoming.step, apart = upcoming.apart;
  auto add_terms = [&](Index k) __attribute__((always_inline)) {
    Floats lanes[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++) lanes[v] = load(panel + v * kLanes);
    panel += pitch;
    UNROLLED for (int i = 0; i < kLines; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) {
        sums[i][v] = Sums::add_product(sums[i][v], lanes[v], lines[i] + k);
      }
    }
  };
  for (Index piece = 0; piece < block.pieces; piece++) {
    const float* const* starts = block.starts + piece * block.lines + first;
    UNROLLED for (int i = 0; i < kLines; i++) lines[i] = starts[least(i, count - 1)];
    Index left = block.length;
    // A narrow tile has few products for each address, so those must be cheap to form.
    for (; kVectors == 1 && step == 1 && left >= kStreams; left -= kStreams) {
      UNROLLED for (int k = 0; k < kStreams; k++) ask_for(next, offset + k * apart), add_terms(k);
      offset += forward;
      UNROLLED for (int i = 0; i < kLines; i++) asm("" : "+r"(lines[i] += kStreams));
    }
    for (Index k = 0, end = left * step; k < end; k += step, offset += forward)
      ask_for(next, offset), add_terms(k);
  }
  upcoming.offset = offset;
  const Index sums_pitch = block.sums_pitch;
  const bool adds = block.adds;
  float* to = block.sums + first * sums_pitch;
  UNROLLED for (int i = 0; i < kLines; i++, to += sums_pitch) {
    if (i >= count) break;
    UNROLLED for (int v = 0; v < kVectors; v++) {
      save(to + v * kLanes, adds ? Sums::add(load(to + v * kLanes), sums[i][v]) : sums[i][v]);
    }
  }
}

constexpr Index lines_per_tile(Index vectors) {
  return least(8, (kRegisters - 1 - vectors) / vectors);
}

template <class Sums, int kVectors = kWidest>
INLINE void multiply_with(const Block& block, Upcoming& upcoming) {
  if constexpr (kVectors > 1) {
    if (block.vectors < kVectors) return multiply_with<Sums, kVectors - 1>(block, upcoming);
  }
  constexpr int kLines = lines_per_tile(kVectors), kFew = kVectors > 2 ? 2 : kLines;
  const Index rows_each = parts(upcoming.row_count, parts(block.lines, kLines));
  for (Index first = 0; first < block.lines;) {
    upcoming.ask_for_rows(rows_each);
    bool is_full = block.lines - first > kLines - kFew || kFew == kLines;
    (is_full ? multiply_tile<Sums, kLines, kVectors>
             : multiply_tile<Sums, kFew, kVectors>)(block, first, upcoming);
    first += is_full ? kLines : kFew;
  }
}

APART void multiply_floats(const Block& block, Upcoming& upcoming) {
  multiply_with<FloatSums>(block, upcoming);
}
