#include "dispatch.h"

#if defined(__x86_64__)
#include <immintrin.h>

VLM_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")

namespace vlm::avx512 {

constexpr int kLanes = 16, kAccumulators = 24, kRows = 12;
using Vec = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
inline Bits load_halves(const void* from) {
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
}
inline Vec load_int8(const void* from) {
  const __m512i words = _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(from)));
  return _mm512_maskz_cvtepi32_ps(0xffff, words);
}
inline void store_low_bytes(void* to, Bits words) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
}

#include "kernels.h"

namespace pairs {
constexpr char kName[] = "AVX-512";
constexpr int kWeightBias = 0, kSumBits = 16;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return Bits(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs))));
}
inline Bits whole_sums(Bits sums) { return Bits(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
#include "dot.h"
}  // namespace pairs

}  // namespace vlm::avx512

VLM_END_TARGET

VLM_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c")

namespace vlm::avx512::vnni {
constexpr char kName[] = "AVX-512 VNNI";
constexpr int kWeightBias = 0, kSumBits = 32;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return Bits(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}
inline Bits whole_sums(Bits sums) { return sums; }
#include "dot.h"
}  // namespace vlm::avx512::vnni

VLM_END_TARGET

VLM_BEGIN_TARGET("avx512bf16,avx512f,avx512bw,avx2,fma,f16c")

namespace vlm::avx512::bfloat16 {
inline Vec dot(Vec sums, Bits weights, Bits inputs) {
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
}
#include "bfloat16_dot.h"
}  // namespace vlm::avx512::bfloat16

VLM_END_TARGET

const vlm::Dot* vlm::avx512::bfloat16_dot() { return __builtin_cpu_supports("avx512bf16") ? &bfloat16::kDot : nullptr; }
const vlm::Dot& vlm::avx512::best_dot() { return __builtin_cpu_supports("avx512vnni") ? vnni::kDot : pairs::kDot; }

const vlm::Version vlm::kAvx512{"avx512", avx512::run, avx512::best_dot, avx512::bfloat16_dot};
#endif
