// A batch of images with their channels last, seen as a matrix. It has a row for each output pixel,
// which holds what each tap of the window reads there.
#pragma once

#include "sources.h"

// One direction of a sliding window.
struct Slide {
  // Of the image as it is stored, of its real part, and of the real outputs.
  Index stored, size, count;
  Index taps, stride, dilation, padding;

  explicit Slide(Call& call)
      : stored(call.number()),
        size(least(call.size(), stored)),
        count(call.size()),
        taps(call.number()),
        stride(call.number()),
        dilation(call.number()),
        padding(call.number()) {}
};

// Each group of channels is one matrix of the batch.
struct Patches final : Source {
  Input entries;
  Extent images;
  Slide down, across;
  Index channels, groups, per_group;

  APART explicit Patches(Call& call)
      : entries(call),
        images(call),
        down(call),
        across(call),
        channels(call.number()),
        groups(call.number()),
        per_group(channels / groups) {
    rows = images.count * down.count * across.count;
    columns = taps() * per_group;
    piece = per_group;
  }

  Index taps() const { return down.taps * across.taps; }

  // With few channels, a row of taps is worth taking as one piece.
  void join_taps() {
    if (groups == 1 && across.dilation == 1 && channels < 32) piece = across.taps * channels;
  }

  void locate(Index group, Index row, Index count, Index column, Index length, const float** starts,
              float* spare) const override {
    alignas(kCacheLine) static const float zeros[1024] = {};
    const Index tap = column / per_group, channel = column % per_group;
    const Index top = tap / across.taps * down.dilation - down.padding;
    const Index left = tap % across.taps * across.dilation - across.padding;
    // The run may go on through this many more pixels.
    const Index reach = (channel + length - 1) / per_group, pitch = round_up(length, kLanes);
    const bool is_float = entries.type == Type::kFloat32;
    Index x = row % across.count, line = row / across.count;
    for (Index i = 0; i < count; x = 0, line++) {
      Index y = line % down.count * down.stride + top;
      Index start = (images.place(line / down.count) * down.stored + y) * across.stored;
      Index size = y >= 0 && y < down.size ? across.size : 0;
      Index from = x * across.stride + left, end = least(count, i + across.count - x);
      for (; i < end; i++, from += across.stride) {
        Index index = (start + from) * channels + group * per_group + channel;
        if (is_float && from >= 0 && from + reach < size) {
          starts[i] = (const float*)entries.data + index;
          continue;
        }
        Index first = most(0, -from * per_group - channel);
        Index last = least(length, (size - from) * per_group - channel);
        starts[i] = first < last ? gather(index, first, last, spare + i * pitch, pitch) : zeros;
      }
    }
  }

 private:
  // The entries from `first` to `last`, among zeros.
  APART const float* gather(Index index, Index first, Index last, float* to, Index length) const {
    for (Index j = 0; j < length; j += kLanes) save(to + j, Floats{});
    for (Index j = first; j < last; j += kLanes)
      save(to + j, entries.at(index + j, last - j), last - j);
    return to;
  }
};
