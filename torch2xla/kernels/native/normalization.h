// Layer norm, RMS norm, argmax and softmax, over the rows of a matrix.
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

// Calls `convert(row, place, to)` for each row, and gives what it leaves at `to` to the Ending.
template <class Convert>
void by_rows(const Pool& pool, const Matrix& x, const Ending& ending, Convert convert) {
  const Index width = x.columns, pitch = round_up(width, kLanes);
  const Index strip = most(1, least(kMostRows, 6144 / pitch));
  parallel(pool, pool.threads_for(16. * x.rows * width), parts(x.rows, strip), [&](Jobs& jobs) {
    float* converted;
    Scratch::divide({{&converted, strip * pitch}});
    for (; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current * strip, count = least(strip, x.rows - first), places[kMostRows];
      const float* rows[kMostRows];
      x.locate(0, first, count, 0, width, rows, converted);
      x.extent.place(first, count, places);
      for (Index i = 0; i < count; i++) convert(rows[i], places[i], converted + i * pitch);
      ending.finish({converted, pitch, first, count, 0, width});
    }
  });
}

// Also gives the rows' means and inverse deviations. The weight and bias are steps of the Ending.
inline void normalization(Call& call) {
  const Matrix x(call);
  const bool is_centred = call.number();
  const float epsilon = call.real();
  const Ending ending(call);
  float *means = (float*)call.output(), *scales = (float*)call.output();
  by_rows(call.pool, x, ending, [=, width = x.columns](const float* row, Index place, float* to) {
    // Two passes, since the mean square less the squared mean cancels badly.
    float mean = is_centred ? sum_over(row, width, [](Floats x) { return x; }) / width : 0;
    float squares = sum_over(row, width, [&](Floats x) { return (x - mean) * (x - mean); });
    float scale = 1 / __builtin_sqrtf(squares / width + epsilon);
    for (Index j = 0; j < width; j += kLanes)
      save(to + j, (load(row + j, width - j) - mean) * scale);
    means[place] = mean, scales[place] = scale;
  });
}

// The place of each row's first NaN, or else of its first maximum.
inline void argmax(Call& call) {
  const Matrix x(call);
  int64_t* places = (int64_t*)call.output();
  parallel(call.pool, call.pool.threads_for(8. * x.rows * x.columns), x.rows, [&](Jobs& jobs) {
    alignas(kCacheLine) float spare[kLongestRun];
    for (; jobs.current >= 0; jobs.next()) {
      float peak = -kInfinity;
      Index place = 0;
      for (Index first = 0; first < x.columns && peak == peak; first += kLongestRun) {
        const Index count = least(kLongestRun, x.columns - first);
        const float* run;
        x.locate(0, jobs.current, 1, first, count, &run, spare);
        if (!sum_over(run, count, [&](Floats x) { return to_floats(~(x <= peak)); })) continue;
        for (Index i = 0; i < count && peak == peak; i++)
          if (!(run[i] <= peak)) peak = run[i], place = first + i;
      }
      places[jobs.current] = place;
    }
  });
}

// In the order of SOFTMAXES in normalization.py. The safe one gives zeros for a row of -inf.
enum class Softmax { kPlain, kSafe, kLogarithm };

inline void softmax(Call& call) {
  const Matrix x(call);
  const Softmax kind = Softmax(call.number());
  const Ending ending(call);
  by_rows(call.pool, x, ending, [=, width = x.columns](const float* row, Index, float* to) {
    Floats tops = spread(-kInfinity);
    for (Index j = 0; j < width; j += kLanes) {
      Floats entries = lane_numbers() < int(least(kLanes, width - j)) ? load(row + j, width - j)
                                                                      : spread(-kInfinity);
      save(to + j, entries), tops = larger(entries, tops);
    }
    float peak = greatest(tops);
    if (kind == Softmax::kSafe && peak == -kInfinity) peak = 0;
    Floats sums = {};
    for (Index j = 0; j < width; j += kLanes) {
      Floats shifted = load(to + j) - peak, weights = exponential(shifted);
      save(to + j, kind == Softmax::kLogarithm ? shifted : weights), sums += weights;
    }
    float sum = total(sums), share = sum == 0 ? 0 : 1 / sum;
    float log = kind == Softmax::kLogarithm ? __builtin_logf(sum) : 0;
    for (Index j = 0; j < width; j += kLanes)
      save(to + j, kind == Softmax::kLogarithm ? load(to + j) - log : load(to + j) * share);
  });
}
