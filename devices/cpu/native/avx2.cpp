#include "dispatch.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace vlm::avx2 {

constexpr int kLanes = 8, kAccumulators = 12, kRows = 6;
using Vec = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

#include "kernels.h"

}  // namespace vlm::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const vlm::Version vlm::kAvx2{"avx2", avx2::run};
#endif
