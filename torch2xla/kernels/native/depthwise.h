// Convolution of each channel with a window of its own, with channels last.
#pragma once

#include "blocks.h"
#include "ending.h"
#include "patches.h"

// A job has so many pixels, and up to so many channels.
constexpr Index kDepthwisePixels = 64, kDepthwiseChannels = 192;

// For eight pixels. Meanwhile it asks for what the next eight read through the `fresh` taps.
template <bool kIsWhole>
INLINE void add_taps(const float* const* starts, Index taps, const float* weights, Index channel,
                     Index count, uint64_t fresh, float* sums) {
  constexpr Index kAtOnce = 8;
  Floats parts[kAtOnce] = {};
  for (Index tap = 0; tap < taps; tap++, starts += kDepthwisePixels) {
    if (fresh >> least(taps - 1 - tap, 63) & 1) {
      UNROLLED for (int i = 0; i < kAtOnce; i++) ask_for<true>(starts[kAtOnce + i], 4 * channel);
    }
    Floats weight = load(weights + tap * kDepthwiseChannels + channel);
    UNROLLED for (int i = 0; i < kAtOnce; i++) {
      parts[i] =
          multiply_add(load(starts[i] + channel, kIsWhole ? kLanes : count), weight, parts[i]);
    }
  }
  UNROLLED for (int i = 0; i < kAtOnce; i++)
      save(sums + i * kDepthwiseChannels + channel, parts[i]);
}

// The Patches have one group. The weight has a row for each channel.
inline void depthwise(Call& call) {
  Patches patches(call);
  Matrix weight(call);
  Ending ending(call);
  const Index taps = patches.taps(), strips = parts(patches.rows, kDepthwisePixels);
  // Counted from the last tap: those that reach pixels which no earlier window has.
  uint64_t fresh = 0;
  for (Index y = 0; y < patches.down.stride; y++)
    for (Index x = 0; x < patches.across.stride; x++)
      fresh |= uint64_t{1} << least(y * patches.across.taps + x, 62);
  const Index count = strips * parts(patches.channels, kDepthwiseChannels);
  Index threads = call.pool.threads_for(8. * patches.rows * patches.columns);
  parallel(call.pool, threads, count, [&](Jobs& jobs) {
    float *weights, *sums, *spare, *pointers;
    Scratch::divide({{&weights, taps * kDepthwiseChannels},
                     {&sums, kDepthwisePixels * kDepthwiseChannels},
                     {&spare, taps * kDepthwisePixels * kDepthwiseChannels},
                     {&pointers, 2 * taps * kDepthwisePixels}});
    const float** starts = (const float**)pointers;
    for (Index held = -1; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current / strips * kDepthwiseChannels;
      Index channels = least(kDepthwiseChannels, patches.channels - first);
      Index pixel = jobs.current % strips * kDepthwisePixels;
      Index pixels = least(kDepthwisePixels, patches.rows - pixel);
      if (held != first)
        copy_columns(weight, {0, first, channels, 0, taps}, weights, kDepthwiseChannels);
      held = first;
      for (Index tap = 0; tap < taps; tap++) {
        const float** own = starts + tap * kDepthwisePixels;
        patches.locate(0, pixel, pixels, tap * patches.channels + first, channels, own,
                       spare + tap * kDepthwisePixels * kDepthwiseChannels);
        for (Index i = pixels; i < kDepthwisePixels; i++) own[i] = own[0];
      }
      const Tile tile = {sums, kDepthwiseChannels, pixel, pixels, first, channels};
      const char* addresses[2 * kMostRows];
      Upcoming upcoming;
      ending.announce(tile, addresses, upcoming);
      for (Index i = 0; i < pixels; i += 8) {
        upcoming.ask_for_rows(8);
        float* to = sums + i * kDepthwiseChannels;
        const uint64_t next = i + 8 < pixels ? fresh : 0;
        Index c = 0;
        for (; c + kLanes <= channels; c += kLanes)
          add_taps<true>(starts + i, taps, weights, c, 0, next, to);
        if (c < channels) add_taps<false>(starts + i, taps, weights, c, channels - c, next, to);
      }
      ending.finish(tile);
    }
  });
}

// The weight's gradient, with a row for each tap.
inline void depthwise_gradient(Call& call) {
  Patches patches(call);
  Matrix gradient(call);
  Ending ending(call);
  const Index taps = patches.taps(), strips = parts(patches.channels, kPanel);
  Index threads = call.pool.threads_for(8. * patches.rows * patches.columns);
  parallel(call.pool, threads, strips * patches.down.taps, [&](Jobs& jobs) {
    const Index count = taps / patches.down.taps;
    float *sums, *spare;
    Scratch::divide({{&sums, count * kPanel}, {&spare, 2 * kMostRows * kPanel}});
    for (; jobs.current >= 0; jobs.next()) {
      Index first = jobs.current / patches.down.taps * kPanel;
      Index channels = least(kPanel, patches.channels - first);
      Index top = jobs.current % patches.down.taps * count;
      memset(sums, 0, 4 * count * kPanel);
      for (Index pixel = 0; pixel < patches.rows; pixel += kMostRows) {
        Index pixels = least(kMostRows, patches.rows - pixel);
        const float *x[kMostRows], *y[kMostRows];
        gradient.locate(0, pixel, pixels, first, channels, y, spare + kMostRows * kPanel);
        for (Index tap = 0; tap < count; tap++) {
          patches.locate(0, pixel, pixels, (top + tap) * patches.channels + first, channels, x,
                         spare);
          for (Index c = 0; c < channels; c += kLanes) {
            Floats sum = {};
            for (Index i = 0; i < pixels; i++)
              sum += load(x[i] + c, channels - c) * load(y[i] + c, channels - c);
            save(sums + tap * kPanel + c, load(sums + tap * kPanel + c) + sum);
          }
        }
      }
      for (Index tap = 0; tap < count; tap++)
        ending.finish({sums + tap * kPanel, kPanel, top + tap, 1, first, channels});
    }
  });
}
