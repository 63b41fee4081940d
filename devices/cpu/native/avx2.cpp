#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

VLM_BEGIN_TARGET("avx2,fma,f16c")

namespace vlm::avx2 {

constexpr int kLanes = 8, kAccumulators = 12, kRows = 6;
using Vec = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
inline Bits load_halves(const void* from) {
  return Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline Vec load_int8(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
inline void store_low_bytes(void* to, Bits words) {
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
  _mm_storel_epi64(static_cast<__m128i*>(to), bytes);
}

#include "kernels.h"

namespace pairs {
constexpr char kName[] = "AVX2";
constexpr int kWeightBias = 0, kSumBits = 16;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return Bits(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
}
inline Bits whole_sums(Bits sums) { return Bits(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#include "dot.h"
}  // namespace pairs

}  // namespace vlm::avx2

VLM_END_TARGET

#if __has_include(<avxvnniintrin.h>)
VLM_BEGIN_TARGET("avxvnni,avx2,fma,f16c")

namespace vlm::avx2::vnni {
constexpr char kName[] = "AVX-VNNI";
constexpr int kWeightBias = 0, kSumBits = 32;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return Bits(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
}
inline Bits whole_sums(Bits sums) { return sums; }
#include "dot.h"
}  // namespace vlm::avx2::vnni

VLM_END_TARGET
#endif

const vlm::Dot& vlm::avx2::best_dot() {
#if __has_include(<avxvnniintrin.h>)
  // Older compilers cannot ask about it by name.
  static const bool has_vnni = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
  }();
  if (has_vnni) return vnni::kDot;
#endif
  return pairs::kDot;
}

const vlm::Dot* vlm::avx2::bfloat16_dot() { return nullptr; }

const vlm::Version vlm::kAvx2{"avx2", avx2::run, avx2::best_dot, avx2::bfloat16_dot};
#endif
