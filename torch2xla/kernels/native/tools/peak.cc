// Bare multiply-adds, for benchmarks/peak.py. Gives how many operations it did.
#include "vectors.h"

extern "C" double multiply_adds(Index rounds, float x, float* sink) {
  constexpr int kChains = kRegisters == 32 ? 16 : 12;
  Floats sums[kChains];
  UNROLLED for (int i = 0; i < kChains; i++) sums[i] = spread(i);
  for (Index round = 0; round < rounds; round++) {
    UNROLLED for (int i = 0; i < kChains; i++) sums[i] =
        multiply_add(sums[i], spread(x), spread(x));
  }
  UNROLLED for (int i = 0; i < kChains; i++)* sink += total(sums[i]);
  return 2. * rounds * kChains * kLanes;
}
