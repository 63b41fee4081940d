#include "dispatch.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

namespace vlm::avx512 {

constexpr int kLanes = 16, kAccumulators = 24, kRows = 12;
using Vec = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

#include "kernels.h"

}  // namespace vlm::avx512

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const vlm::Version vlm::kAvx512{"avx512", avx512::run};
#endif
