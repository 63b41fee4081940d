#include "dispatch.h"

#if defined(__aarch64__)
#include <arm_neon.h>

namespace vlm::neon {

constexpr int kLanes = 4, kAccumulators = 24, kRows = 6;
using Vec = float32x4_t;
using Bits = uint32x4_t;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load_float16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const std::uint16_t*>(from))));
}

#include "kernels.h"

}  // namespace vlm::neon

const vlm::Version vlm::kNeon{"neon", neon::run};
#endif
