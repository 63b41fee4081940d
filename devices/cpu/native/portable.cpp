// No intrinsics: the compiler lowers these vectors to whatever the target has.
#include "dispatch.h"

namespace vlm::portable {

constexpr int kLanes = 4, kAccumulators = 8, kRows = 4;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec load_float16(const void* from) {
  const auto* halves = static_cast<const std::uint16_t*>(from);
  const Bits bits{halves[0], halves[1], halves[2], halves[3]};
  const Bits shifted = (bits & 0x7fff) << 13;
  const Bits magnitude = Bits(Vec(shifted) * 0x1p112f);  // moves the exponent's bias, subnormals included
  const Bits non_finite = Bits(shifted >= 0x0f800000) & 0x7f800000;
  return Vec(magnitude | non_finite | (bits & 0x8000) << 16);
}

#include "kernels.h"

}  // namespace vlm::portable

const vlm::Version vlm::kPortable{"portable", portable::run};
