#include "dispatch.h"

#if defined(__aarch64__)
#include <arm_neon.h>

// Apple's compiler assumes the dot product instructions. On Linux, GCC builds them apart and the CPU is asked.
#if !defined(__ARM_FEATURE_DOTPROD) && defined(__linux__) && !defined(__clang__)
#include <sys/auxv.h>
#define VLM_ASKS_FOR_DOTPROD
#endif

namespace vlm::neon {

constexpr int kLanes = 4, kAccumulators = 24, kRows = 6;
using Vec = float32x4_t;
using Bits = uint32x4_t;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load_float16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const std::uint16_t*>(from))));
}
inline Bits load_halves(const void* from) { return vmovl_u16(vld1_u16(static_cast<const std::uint16_t*>(from))); }
inline Vec load_int8(const void* from) {
  std::uint32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word)))));
}
inline void store_low_bytes(void* to, Bits words) {
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(vmovn_u32(words), vmovn_u32(words)));
  __builtin_memcpy(to, &bytes, kLanes);
}

#include "kernels.h"

namespace widening {
constexpr char kName[] = "NEON";
constexpr int kWeightBias = 128, kSumBits = 32;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  const int8x16_t a = int8x16_t(weights ^ 0x80808080u), b = int8x16_t(inputs);
  return Bits(vpadalq_s16(int32x4_t(sums), vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
}
inline Bits whole_sums(Bits sums) { return sums; }
#include "dot.h"
}  // namespace widening

}  // namespace vlm::neon

#if defined(VLM_ASKS_FOR_DOTPROD)
VLM_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#if defined(VLM_ASKS_FOR_DOTPROD) || defined(__ARM_FEATURE_DOTPROD)
namespace vlm::neon::dotprod {
constexpr char kName[] = "NEON dot product";
constexpr int kWeightBias = 128, kSumBits = 32;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return Bits(vdotq_s32(int32x4_t(sums), int8x16_t(weights ^ 0x80808080u), int8x16_t(inputs)));
}
inline Bits whole_sums(Bits sums) { return sums; }
#include "dot.h"
}  // namespace vlm::neon::dotprod
#endif
#if defined(VLM_ASKS_FOR_DOTPROD)
VLM_END_TARGET
#endif

const vlm::Dot& vlm::neon::best_dot() {
#if defined(VLM_ASKS_FOR_DOTPROD)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? dotprod::kDot : widening::kDot;
#elif defined(__ARM_FEATURE_DOTPROD)
  return dotprod::kDot;
#else
  return widening::kDot;
#endif
}

const vlm::Dot* vlm::neon::bfloat16_dot() { return nullptr; }

const vlm::Version vlm::kNeon{"neon", neon::run, neon::best_dot, neon::bfloat16_dot};
#endif
