// The processor's vectors, and how numbers of each type get in and out of them.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernels need a processor with AVX2 or NEON."
#endif

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define HAS_AVX512
#endif

#define INLINE inline __attribute__((always_inline))
#define APART __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(HAS_AVX512)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#else
constexpr Index kLanes = 4, kRegisters = 32;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr Index kCacheLine = 64;

// In the order of TYPES in calls.py.
enum class Type { kFloat32, kBfloat16, kFloat16, kInt8, kUint8 };

constexpr Index bytes_of(Type type) {
  return type == Type::kFloat32 ? 4 : type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 1;
}

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index parts(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return parts(count, size) * size; }

template <class T>
INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

// A core reads memory a third faster from this many places at once than from one.
constexpr Index kStreams = 8;

// Starts to fetch memory, which may lie past the end of the array. What is needed soon goes to the
// nearest cache.
template <bool kIsSoon = false>
INLINE void ask_for(const void* start, Index offset) {
  __builtin_prefetch((const void*)(uintptr_t(start) + offset), 0, kIsSoon ? 3 : 2);
}

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void save(float* to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Floats spread(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
// Gives `b` if either is NaN.
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The compiler fuses no arithmetic by itself, so that sums round alike in every loop.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(HAS_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return vfmaq_f32(c, a, b);
#endif
}

// One vector of integers or 16-bit patterns. GCC would widen them an entry at a time.
template <Type kType>
INLINE Ints load_integers(const char* from) {
#if defined(HAS_AVX512)
  if (kType == Type::kInt8) return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
  if (kType == Type::kUint8) return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from));
  return (Ints)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  if (kType == Type::kInt8) return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
  if (kType == Type::kUint8) return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
  return (Ints)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  if (bytes_of(kType) == 2) return (Ints)vmovl_u16(read<uint16x4_t>(from));
  uint32x2_t four = vdup_n_u32(read<uint32_t>(from));
  if (kType == Type::kInt8) return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)four)));
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)four)));
#endif
}

INLINE Floats from_float16(Halves x) {
#if defined(HAS_AVX512)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  return vcvt_f32_f16((float16x4_t)x);
#endif
}

INLINE Halves to_float16(Floats x) {
#if defined(HAS_AVX512)
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  return (Halves)vcvt_f16_f32(x);
#endif
}

// To the nearest number of a float type, with ties to even.
INLINE Floats rounded(Type type, Floats x) {
  if (type == Type::kFloat32) return x;
  if (type == Type::kFloat16) return from_float16(to_float16(x));
  Bits bits = (Bits)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
  return (Floats)((x == x ? nearest : bits | 0x400000) & 0xffff0000);
}

template <Type kType>
INLINE Floats load_as(const char* from) {
  if (kType == Type::kFloat32) return read<Floats>(from);
  if (kType == Type::kFloat16) return from_float16(read<Halves>(from));
  if (kType == Type::kBfloat16) return (Floats)((Bits)load_integers<kType>(from) << 16);
  return to_floats(load_integers<kType>(from));
}

// Copies at most one vector's bytes.
INLINE void copy_few(void* to, const void* from, Index bytes) {
#if defined(HAS_AVX512)
  __mmask64 mask = ~uint64_t{0} >> (64 - bytes);
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  memcpy(to, from, bytes);
#endif
}

// At most one vector's bytes, and zeros after them.
INLINE Floats load_few(const void* from, Index bytes) {
#if defined(HAS_AVX512)
  return (Floats)_mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - bytes), from);
#else
  Floats x = {};
  memcpy(&x, from, bytes);
  return x;
#endif
}

// A vector of the `count` entries that are left, which must be at least one.
INLINE Floats load(const float* from, Index count) {
  return count >= kLanes ? load(from) : load_few(from, 4 * count);
}

INLINE void save(float* to, Floats x, Index count) {
  count >= kLanes ? save(to, x) : copy_few(to, &x, 4 * count);
}

APART Floats load_narrow(Type type, const char* from, Index count) {
  Floats few;
  if (count < kLanes) {
    few = load_few(from, count * bytes_of(type));
    from = (const char*)&few;
  }
  if (type == Type::kBfloat16) return load_as<Type::kBfloat16>(from);
  return type == Type::kFloat16 ? load_as<Type::kFloat16>(from) : load_as<Type::kInt8>(from);
}

// Of the entries from `index` on.
INLINE Floats load(Type type, const char* data, Index index, Index count) {
  if (type == Type::kFloat32) return load((const float*)data + index, count);
  return load_narrow(type, data + index * bytes_of(type), count);
}

INLINE float load_one(Type type, const char* data, Index index) {
  if (type == Type::kFloat32) return read<float>(data + 4 * index);
  return type == Type::kInt8 ? (int8_t)data[index] : load(type, data, index, 1)[0];
}

INLINE void save(Type type, char* data, Index index, Floats x, Index count) {
  if (type == Type::kFloat32) return save((float*)data + index, x, count);
  Halves narrow = type == Type::kFloat16
                      ? to_float16(x)
                      : __builtin_convertvector((Bits)rounded(type, x) >> 16, Halves);
  if (count < kLanes) return copy_few(data + 2 * index, &narrow, 2 * count);
  memcpy(data + 2 * index, &narrow, sizeof narrow);
}

template <class Pick, int... kLane>
INLINE Floats shuffle(Floats a, Floats b, Pick pick, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(kLane)...});
#endif
}

// Lane i gets entry `pick(i)` of the two vectors, laid end to end.
template <class Pick>
INLINE Floats shuffle(Floats a, Floats b, Pick pick) {
  return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>());
}

// Adds up the lanes whose numbers leave the same remainder by `kKept`.
template <int kKept, int kStep = kLanes / 2>
INLINE Floats folded(Floats x) {
  if constexpr (kStep < kKept) {
    return x;
  } else {
    return folded<kKept, kStep / 2>(x + shuffle(x, x, [](int i) { return i ^ kStep; }));
  }
}

INLINE float total(Floats x) { return folded<1>(x)[0]; }

// Adds the lanes that are `kStep` apart: a's where a lane's number lacks that bit, and else b's.
template <int kStep>
INLINE Floats paired(Floats a, Floats b) {
  return shuffle(a, b, [](int i) { return i & kStep ? int(kLanes) + i : i; }) +
         shuffle(a, b, [](int i) { return (i & kStep ? int(kLanes) + i : i) ^ kStep; });
}

// The totals of four vectors, in the first four lanes.
INLINE Floats totals(Floats a, Floats b, Floats c, Floats d) {
  return folded<4>(paired<2>(paired<1>(a, b), paired<1>(c, d)));
}

// Of the lanes, none of which may be NaN.
INLINE float greatest(Floats x) {
  float found = x[0];
  UNROLLED for (int i = 1; i < kLanes; i++) found = x[i] > found ? x[i] : found;
  return found;
}

// Of a square of kLanes vectors. Each stage swaps the blocks that lie off the diagonal.
template <int kStep = kLanes / 2>
INLINE void transpose(Floats* rows) {
  UNROLLED for (int row = 0; row < kLanes; row++) {
    if (row & kStep) continue;
    Floats a = rows[row], b = rows[row + kStep];
    rows[row] = shuffle(a, b, [](int i) { return i & kStep ? int(kLanes) + i - kStep : i; });
    rows[row + kStep] =
        shuffle(a, b, [](int i) { return i & kStep ? int(kLanes) + i : i + kStep; });
  }
  if constexpr (kStep > 1) transpose<kStep / 2>(rows);
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLLED for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}
