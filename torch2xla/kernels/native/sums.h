// Sums down the columns of a matrix, of which XLA takes one column at a time.
#pragma once

#include "sources.h"

// For each slab of rows, the sums of `a - first` and of `(a - first) * (b - second)`, where those
// two have an entry for each column.
inline void column_sums(Call& call) {
  const Matrix a(call), b(call);
  const float *first = (const float*)call.input(), *second = (const float*)call.input();
  const Index slabs = call.number(), width = a.columns, strips = parts(width, kLongestRun);
  float *sums = (float*)call.output(), *products = (float*)call.output();
  Index threads = call.pool.threads_for(16. * a.rows * width);
  parallel(call.pool, threads, slabs * strips, [&](Jobs& jobs) {
    constexpr Index kRows = 16;
    alignas(kCacheLine) float spare[2][kRows * kLongestRun];
    for (; jobs.current >= 0; jobs.next()) {
      Index slab = jobs.current / strips, column = jobs.current % strips * kLongestRun;
      Index length = least(kLongestRun, width - column), end = a.rows * (slab + 1) / slabs;
      Floats own[kLongestRun / kLanes][2] = {};
      for (Index row = a.rows * slab / slabs; row < end; row += kRows) {
        Index count = least(kRows, end - row);
        const float *x[kRows], *y[kRows];
        a.locate(0, row, count, column, length, x, spare[0]);
        b.locate(0, row, count, column, length, y, spare[1]);
        for (Index j = 0, left = length; left > 0; j += kLanes, left -= kLanes) {
          Floats u = load(first + column + j, left), v = load(second + column + j, left);
          Floats sum = {}, product = {};
          for (Index i = 0; i < count; i++) {
            Floats term = load(x[i] + j, left) - u;
            sum += term, product += term * (load(y[i] + j, left) - v);
          }
          own[j / kLanes][0] += sum, own[j / kLanes][1] += product;
        }
      }
      for (Index j = 0, start = slab * width + column; j < length; j += kLanes) {
        save(sums + start + j, own[j / kLanes][0], length - j);
        save(products + start + j, own[j / kLanes][1], length - j);
      }
    }
  });
}
