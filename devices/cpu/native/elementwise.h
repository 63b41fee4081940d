// Vector helpers and the element-wise steps that the larger kernels fuse.

#define VLM_UNROLL _Pragma("GCC unroll 32")

using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));
using Half = std::uint16_t;

inline Vec load(const void* from) {
  Vec value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Makes the compiler take the value as it is, in a register.
inline void pin(Bits& value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
}

// For a value with several uses, which the compiler would otherwise load again for each.
inline Bits load_once(const void* from) {
  Bits value = Bits(load(from));
  pin(value);
  return value;
}

inline Bits repeated(const void* word) {
  float value;
  __builtin_memcpy(&value, word, sizeof value);
  return Bits(splat(value));
}

inline void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

// For the end of a row: these touch only the first `count` floats.
inline Vec load_some(const float* from, i64 count) {
  if (count >= kLanes) return load(from);
  Vec value{};
  __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

inline void store_some(float* to, Vec value, i64 count) {
  if (count >= kLanes) return store(to, value);
  __builtin_memcpy(to, &value, count * sizeof(float));
}

template <int Stride, std::size_t... Lane>
inline Vec swapped(Vec value, std::index_sequence<Lane...>) {
  return Vec{value[Lane ^ Stride]...};
}

// Each lane takes the value of the one `Stride` away, within blocks of twice that.
template <int Stride>
inline Vec swapped(Vec value) {
  return swapped<Stride>(value, std::make_index_sequence<kLanes>());
}

// Transposes the squares of twice `Stride` vectors and lanes, of which the whole one is made.
template <int Stride, std::size_t... Lane>
__attribute__((always_inline)) inline void transpose_square(Vec (&rows)[kLanes], std::index_sequence<Lane...> lanes) {
  VLM_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (row & Stride) continue;
    const Vec upper = rows[row], lower = rows[row + Stride];
    rows[row] = Vec{(Lane & Stride ? lower[Lane ^ Stride] : upper[Lane])...};
    rows[row + Stride] = Vec{(Lane & Stride ? lower[Lane] : upper[Lane ^ Stride])...};
  }
  if constexpr (Stride > 1) transpose_square<Stride / 2>(rows, lanes);
}

// Both counts are multiples of kLanes.
inline void transpose(const float* from, i64 rows, i64 columns, float* to) {
  for (i64 row = 0; row < rows; row += kLanes) {
    for (i64 column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
      VLM_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * columns + column);
      transpose_square<kLanes / 2>(square, std::make_index_sequence<kLanes>());
      VLM_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (column + i) * rows + row, square[i]);
    }
  }
}

inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Vec magnitude(Vec value) { return Vec(Bits(value) & 0x7fffffffu); }

// Gives each lane the sum of all the lanes that agree with it in the bit `Apart`.
template <int Apart = 0, int Stride = kLanes / 2>
inline Vec summed(Vec value) {
  if constexpr (Stride != Apart) value += swapped<Stride>(value);
  if constexpr (Stride > 1) value = summed<Apart, Stride / 2>(value);
  return value;
}

template <int Stride = kLanes / 2>
inline float max_lanes(Vec value) {
  value = larger(value, swapped<Stride>(value));
  if constexpr (Stride > 1) return max_lanes<Stride / 2>(value);
  return value[0];
}

inline float sum_lanes(Vec value) { return summed(value)[0]; }

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

inline Vec load_bfloat16(const void* from) { return Vec(load_halves(from) << 16); }

inline float widen(std::uint32_t half) {
  const std::uint32_t bits = half << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The nearest bfloat16, in the low half of each word.
inline Bits to_bfloat16(Vec value) {
  const Bits bits = Bits(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

// The same for float16. A value that is too large becomes the largest that there is.
inline Bits to_float16(Vec value) {
  const Vec size = magnitude(value) > 65504.f ? splat(65504) : magnitude(value);
  const Bits normal = (Bits(size) - (112u << 23) + 0xfff + (Bits(size) >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) & 0x7ff;  // the sum's last place is worth float16's
  return value == value ? (size < 0x1p-14f ? subnormal : normal) | (Bits(value) >> 16 & 0x8000) : Bits{} + 0x7e00;
}

// Numbers that lie one after another in a floating-point format.
template <Format F>
struct Numbers {
  using Element = std::conditional_t<F == kFloat32, float, Half>;

  static Vec read(const Element* from) {
    return F == kFloat32 ? load(from) : F == kFloat16 ? load_float16(from) : load_bfloat16(from);
  }

  static void write(const float* from, i64 count, Element* to, i64 stride = 1) {
    for (i64 first = 0; first < count; first += kLanes) {
      const Vec value = load_some(from + first, count - first);
      const Bits halves = F == kFloat16 ? to_float16(value) : to_bfloat16(value);
      if (F != kFloat32 && stride == 1 && count - first >= kLanes) {
        using Halves = Half __attribute__((vector_size(sizeof(Vec) / 2)));
        const Halves narrow = __builtin_convertvector(halves, Halves);
        __builtin_memcpy(to + first, &narrow, sizeof narrow);
        continue;
      }
      for (i64 lane = 0; lane < std::min<i64>(kLanes, count - first); ++lane) {
        to[(first + lane) * stride] = F == kFloat32 ? Element(value[lane]) : Element(halves[lane]);
      }
    }
  }
};

// Calls body(std::integral_constant<Format, format>), for a floating-point format.
template <class Body>
inline void with_format(Format format, Body body) {
  if (format == kFloat16) return body(std::integral_constant<Format, kFloat16>());
  if (format == kBfloat16) return body(std::integral_constant<Format, kBfloat16>());
  body(std::integral_constant<Format, kFloat32>());
}

// Beyond this, softmax and sigmoid are flat in float32; stopping here keeps slow subnormals out of later products.
constexpr float kExpLimit = 60;

// e^x for x <= kExpLimit: exactly 0 below -kExpLimit, and NaN for NaN.
inline Vec exponential(Vec x) {
  const Vec shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Vec power = shifted - kRounder;
  // ln 2 in two parts, the first short enough that its product is exact.
  Vec rest = multiply_add(power, splat(-0.693359375f), x);
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  Vec series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = multiply_add(series, rest, splat(term));
  }
  const Vec result = series * Vec((Bits(shifted) + 127) << 23);
  return x < -kExpLimit ? Vec{} : result;
}

// Abramowitz and Stegun's 7.1.26, whose error in erf is below 1.5e-7.
inline Vec exact_gelu(Vec x) {
  const Vec t = 1.f / multiply_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Vec tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(x < -kExpLimit ? splat(kExpLimit) : -x)); }
inline float sigmoid(float x) { return sigmoid(splat(x))[0]; }

inline Vec activate(Vec x, const Activation& activation) {
  if (activation.is_exact_gelu) return exact_gelu(x);
  const Vec exponent = -x * multiply_add(x * x, splat(activation.cubic), splat(activation.linear));
  return x / (1.f + exponential(exponent > kExpLimit ? splat(kExpLimit) : exponent));
}

inline float mean_of(const float* x, i64 size) {
  Vec sums{};
  i64 i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += load(x + i);
  float sum = sum_lanes(sums);
  for (; i < size; ++i) sum += x[i];
  return sum / size;
}

inline float inverse_rms(const float* x, i64 size, double eps, float centre = 0) {
  Vec squares{};
  i64 i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Vec centred = load(x + i) - centre;
    squares = multiply_add(centred, centred, squares);
  }
  float sum = sum_lanes(squares);
  for (; i < size; ++i) sum += (x[i] - centre) * (x[i] - centre);
  return 1 / std::sqrt(sum / size + float(eps));
}

inline void normalise_in_place(float* x, i64 size, const Norm& norm) {
  if (!norm.weight) return;
  const float scale = inverse_rms(x, size, norm.eps);
  for (i64 i = 0; i < size; ++i) x[i] = x[i] * scale * norm.weight[i];
}

inline void rotate_in_place(float* __restrict x, i64 size, const Rotation& rotation, i64 token) {
  if (!rotation.cos.data) return;
  const float *cos = rotation.cos[token], *sin = rotation.sin[token];
  const i64 half = size / 2;
  for (i64 i = 0; i < half; ++i) {
    const float first = x[i], second = x[half + i];
    x[i] = first * cos[i] - second * sin[i];
    x[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

// Calls body(std::integral_constant<int, rows>), so that a tile's sums can live in registers.
template <int Most = kRows, class Body>
inline void with_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(std::integral_constant<int, Most>());
}
