// No intrinsics: the compiler lowers these vectors to whatever the target has.
#include "dispatch.h"

namespace vlm::portable {

constexpr int kLanes = 4, kAccumulators = 8, kRows = 4;
using Vec = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
inline Bits load_halves(const void* from) {
  const auto* halves = static_cast<const std::uint16_t*>(from);
  return Bits{halves[0], halves[1], halves[2], halves[3]};
}
inline Vec load_int8(const void* from) {
  const auto* bytes = static_cast<const std::int8_t*>(from);
  return Vec{float(bytes[0]), float(bytes[1]), float(bytes[2]), float(bytes[3])};
}
inline void store_low_bytes(void* to, Bits words) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<std::uint8_t*>(to)[lane] = words[lane];
}
inline Vec load_float16(const void* from) {
  const Bits bits = load_halves(from);
  const Bits shifted = (bits & 0x7fff) << 13;
  const Bits magnitude = Bits(Vec(shifted) * 0x1p112f);  // moves the exponent's bias, subnormals included
  const Bits non_finite = Bits(shifted >= 0x0f800000) & 0x7f800000;
  return Vec(magnitude | non_finite | (bits & 0x8000) << 16);
}

#include "kernels.h"

constexpr char kName[] = "portable vectors";
constexpr int kWeightBias = 0, kSumBits = 16;
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  using Halves = std::uint16_t __attribute__((vector_size(16)));
  using SignedHalves = std::int16_t __attribute__((vector_size(16)));
  const Halves even = (Halves(weights) & 255) * Halves(SignedHalves(Halves(inputs) << 8) >> 8);
  return Bits(Halves(sums) + even + (Halves(weights) >> 8) * Halves(SignedHalves(inputs) >> 8));
}
inline Bits whole_sums(Bits sums) { return Bits((Signed(sums << 16) >> 16) + (Signed(sums) >> 16)); }
#include "dot.h"

const Dot& best_dot() { return kDot; }
const Dot* bfloat16_dot() { return nullptr; }

}  // namespace vlm::portable

const vlm::Version vlm::kPortable{"portable", portable::run, portable::best_dot, portable::bfloat16_dot};
