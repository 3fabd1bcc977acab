// The exponential, and the activations that are made from it.
#pragma once

#include "vectors.h"

// By Horner's rule, with the highest power's coefficient first.
template <int kCount>
INLINE Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
  Floats sum = spread(coefficients[0]);
  UNROLLED for (int i = 1; i < kCount; i++) sum = multiply_add(sum, x, spread(coefficients[i]));
  return sum;
}

// For x up to 88. It keeps NaN, and gives zero in place of a subnormal.
INLINE Floats exponential(Floats x) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kShifter = 0x1.8p23f;
  Floats shifted = multiply_add(x, spread(1.44269504f), spread(kShifter)), n = shifted - kShifter;
  // x - n log 2, with the logarithm in two parts so that the first product is exact.
  Floats rest = multiply_add(n, spread(2.12194440e-4f), multiply_add(n, spread(-0.693359375f), x));
  Floats series = polynomial(rest, {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, .5f, 1.f, 1.f});
  return x < -87.3f ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

// It keeps NaN.
INLINE Floats clamped(Floats x, Floats low, Floats high) {
  x = larger(low, x);
  return high < x ? high : x;
}

INLINE Floats sigmoid(Floats x) {
  Floats small = exponential(-magnitude(x));
  return (x < 0 ? small : spread(1)) / (1 + small);
}

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

// (1 + tanh u) / 2 is sigmoid 2u.
INLINE Floats gelu_tanh(Floats x) {
  return x * sigmoid(x * polynomial(x * x, {1.59576912f * .044715f, 1.59576912f}));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
INLINE Floats gelu(Floats x) {
  Floats t = 1 / polynomial(magnitude(x), {.2316419f, 1.f});
  Floats series =
      polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -.356563782f, .319381530f});
  Floats tail = t * .39894228f * series * exponential(-.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}
