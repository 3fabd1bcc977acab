// Layer norm and RMS norm, over the rows of a matrix. The weight and bias are steps of the Ending.
#pragma once

#include "ending.h"

// The sum of `term(vector)` over a row, in four chains. Lanes past its end add nothing.
template <class Term>
INLINE float sum_over(const float* row, Index width, Term term) {
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    UNROLLED for (int v = 0; v < 4; v++) sums[v] += term(load(row + i + v * kLanes));
  }
  for (; i < width; i += kLanes)
    sums[0] += lane_numbers() < int(width - i) ? term(load(row + i, width - i)) : Floats{};
  return total(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Gives the normalised rows, their means, and their inverse deviations.
inline void normalization(Call& call) {
  const Matrix x(call);
  const bool is_centred = call.number();
  const float epsilon = call.real();
  const Ending ending(call);
  float *means = (float*)call.output(), *scales = (float*)call.output();
  const Index width = x.columns, pitch = round_up(width, kLanes);
  const Index strip = most(1, least(kMostRows, 6144 / pitch));
  Index threads = call.pool.threads_for(16. * x.rows * width);
  parallel(call.pool, threads, parts(x.rows, strip), [&](Jobs& jobs) {
    float* normal;
    Scratch::divide({{&normal, strip * pitch}});
    for (; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current * strip, count = least(strip, x.rows - first), places[kMostRows];
      const float* rows[kMostRows];
      x.locate(0, first, count, 0, width, rows, normal);
      x.extent.place(first, count, places);
      for (Index i = 0; i < count; i++) {
        const float* row = rows[i];
        // Two passes, since the mean square less the squared mean cancels badly.
        float mean = is_centred ? sum_over(row, width, [](Floats x) { return x; }) / width : 0;
        float squares = sum_over(row, width, [&](Floats x) { return (x - mean) * (x - mean); });
        float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
        for (Index j = 0; j < width; j += kLanes)
          save(normal + i * pitch + j, (load(row + j, width - j) - mean) * scale);
        means[places[i]] = mean, scales[places[i]] = scale;
      }
      ending.finish({normal, pitch, first, count, 0, width});
    }
  });
}
