// Copies that XLA does badly on a CPU.
#pragma once

#include "ending.h"

// Of each matrix in a batch. XLA would take an entry at a time, and pass the turned layout on.
inline void transposition(Call& call) {
  const Matrix source(call);
  const Index batch = call.number();
  const Ending ending(call);
  constexpr Index kSide = kMostRows;
  const Index down = parts(source.rows, kSide), across = parts(source.columns, kSide);
  Index threads = call.pool.threads_for(16. * batch * source.rows * source.columns);
  parallel(call.pool, threads, batch * across, [&](Jobs& jobs) {
    alignas(kCacheLine) float turned[kSide * kSide];
    for (; jobs.current >= 0; jobs.next()) {
      Index item = jobs.current / across, column = jobs.current % across * kSide;
      Index columns = least(kSide, source.columns - column);
      for (Index row = 0; row < down * kSide; row += kSide) {
        Index rows = least(kSide, source.rows - row);
        copy_columns(source, {item, row, rows, column, columns}, turned, kSide);
        ending.finish({turned, kSide, item * source.columns + column, columns, row, rows});
      }
    }
  });
}

// Reads the slices of a table at some indices, or writes them in place. For bfloat16, XLA would
// widen the whole table. A bad index is skipped, since the program has a check for it.
inline void slices(Call& call) {
  const bool writes = call.number();
  const Index outer = call.number(), size = call.number(), count = call.number();
  const Index bytes = call.number();
  const char *source = call.input(), *indices = call.input();
  char* result = call.output();
  for (Index o = 0; o < outer; o++) {
    for (Index i = 0; i < count; i++) {
      Index index = read<int64_t>(indices + 8 * i);
      if (index < 0 || index >= size) continue;
      Index in_table = (o * size + index) * bytes, in_order = (o * count + i) * bytes;
      memcpy(result + (writes ? in_table : in_order), source + (writes ? in_order : in_table),
             bytes);
    }
  }
}
