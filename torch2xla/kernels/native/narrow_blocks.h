// Blocks for the processor's own products of int8 and bfloat16. To everything else, four or two
// neighbouring entries are one float, and an int32 sum is one too.
#pragma once

#include "blocks.h"

#if (defined(HAS_AVX512) && defined(__AVX512VNNI__)) || \
    (!defined(HAS_AVX512) && defined(__AVXVNNI__)) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteProducts = true;

// x86 takes one operand as unsigned, so the panel's bytes are raised by 128 as they are read.
#if defined(__aarch64__)
constexpr uint32_t kRaise = 0;
#else
constexpr uint32_t kRaise = 0x80808080;
#endif

INLINE Ints add_byte_products(Ints sums, Bits raised, Ints bytes) {
#if defined(HAS_AVX512)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)raised, (__m512i)bytes);
#elif defined(__AVX2__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)raised, (__m256i)bytes);
#else
  return vdotq_s32(sums, (int8x16_t)raised, (int8x16_t)bytes);
#endif
}

struct ByteSums {
  static INLINE Floats add(Floats a, Floats b) { return (Floats)((Bits)a + (Bits)b); }
  static INLINE Floats add_product(Floats sum, Floats lanes, const float* entry) {
    return (Floats)add_byte_products((Ints)sum, (Bits)lanes ^ kRaise,
                                     read<int32_t>(entry) + Ints{});
  }
};

// For lines of one contiguous piece.
APART void multiply_bytes(const Block& block, Upcoming& upcoming) {
  multiply_with<ByteSums>(block, upcoming);
  for (Index i = 0; kRaise && i < block.lines; i++) {
    Ints parts = {};
    for (Index k = 0; k < block.length; k += kLanes) {
      Floats bytes = load(block.starts[i] + k, block.length - k);
      parts = add_byte_products(parts, kRaise + Bits{}, (Ints)bytes);
    }
    uint32_t excess = 0;
    for (int lane = 0; lane < kLanes; lane++) excess += parts[lane];
    float* sums = block.sums + i * block.sums_pitch;
    for (Index j = 0; j < block.vectors * kLanes; j += kLanes)
      save(sums + j, (Floats)((Bits)load(sums + j) - excess));
  }
}
#else
constexpr bool kHasByteProducts = false;
inline void multiply_bytes(const Block&, Upcoming&) {}
#endif

#if defined(HAS_AVX512) && defined(__AMX_INT8__) && defined(__AMX_BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux gives a process the matrix units (AMX) when it asks, as torch's own kernels do.
inline bool has_matrix_units() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted;
}

// Makes this thread's eight matrix registers squares of 16 by 16 floats, while it lives.
struct MatrixUnits {
  const bool is_used;

  explicit MatrixUnits(bool is_used) : is_used(is_used) {
    struct alignas(64) Shapes {
      uint8_t palette[16];
      uint16_t bytes[16];
      uint8_t rows[16];
    } static const shapes = {
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    if (is_used) _tile_loadconfig(&shapes);
  }

  ~MatrixUnits() {
    if (is_used) _tile_release();
  }
};

// For evenly spaced lines of one piece. Their count and length are multiples of 16. Registers 0 to
// 3 hold two by two squares of sums, 4 and 5 the lines' entries, and 6 and 7 the panel's.
template <bool kIsBytes>
APART void multiply_squares(const Block& block, Upcoming& upcoming) {
#define ADD_PRODUCT(sums, lines, lanes) \
  if (kIsBytes) {                       \
    _tile_dpbssd(sums, lines, lanes);   \
  } else {                              \
    _tile_dpbf16ps(sums, lines, lanes); \
  }
  const Index apart = 4 * (block.starts[1] - block.starts[0]), pitch = block.panel_pitch;
  const Index sums_apart = 4 * block.sums_pitch, length = block.length;
  Index offset = upcoming.offset;
  const Index rows_each = parts(upcoming.row_count, parts(length, 16));
  asm volatile("" ::: "memory");  // GCC does not know that these instructions touch memory
  for (Index i = 0; i < block.lines; i += 32) {
    for (Index v = 0; v < block.vectors; v += 2) {
      // A last single square is computed twice, in place of its neighbour.
      Index down = i + 16 < block.lines ? 16 : 0, right = v + 1 < block.vectors ? 16 : 0;
      float *upper = block.sums + i * block.sums_pitch + 16 * v,
            *lower = upper + down * block.sums_pitch;
      if (block.adds) {
        _tile_loadd(0, upper, sums_apart);
        _tile_loadd(1, upper + right, sums_apart);
        _tile_loadd(2, lower, sums_apart);
        _tile_loadd(3, lower + right, sums_apart);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      const float *first = block.starts[i], *second = block.starts[i + down];
      const float* panel = block.panel + 16 * v;
      for (Index k = 0; k < length; k += 16, panel += 16 * pitch) {
        for (upcoming.offset += 16 * upcoming.step / kStreams; offset < upcoming.offset;
             offset += kCacheLine)
          for (Index s = 0; s < kStreams; s++) ask_for(upcoming.start, offset + s * upcoming.apart);
        upcoming.ask_for_rows(rows_each);
        _tile_loadd(4, first + k, apart);
        _tile_stream_loadd(6, panel, 4 * pitch);
        ADD_PRODUCT(0, 4, 6);
        _tile_stream_loadd(7, panel + right, 4 * pitch);
        ADD_PRODUCT(1, 4, 7);
        _tile_loadd(5, second + k, apart);
        ADD_PRODUCT(2, 5, 6);
        ADD_PRODUCT(3, 5, 7);
      }
      _tile_stored(0, upper, sums_apart);
      _tile_stored(1, upper + right, sums_apart);
      _tile_stored(2, lower, sums_apart);
      _tile_stored(3, lower + right, sums_apart);
    }
  }
  asm volatile("" ::: "memory");
#undef ADD_PRODUCT
}
#else
inline bool has_matrix_units() { return false; }
struct MatrixUnits {
  explicit MatrixUnits(bool) {}
};
template <bool kIsBytes>
void multiply_squares(const Block&, Upcoming&) {}
#endif
