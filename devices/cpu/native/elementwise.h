// Vector helpers and the element-wise steps that the larger kernels fuse.

#define VLM_UNROLL _Pragma("GCC unroll 32")

inline Vec load(const void* from) {
  Vec value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// For a value with several uses, which the compiler would otherwise load again for each.
inline Bits load_once(const void* from) {
  Bits value = Bits(load(from));
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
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

inline float sum_lanes(Vec value) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

inline float max_lanes(Vec value) {
  float largest = value[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = value[lane] > largest ? value[lane] : largest;
  return largest;
}

// Beyond this, softmax and sigmoid are flat in float32; stopping here keeps slow subnormals out of later products.
constexpr float kExpLimit = 60;

// e^x for x <= kExpLimit: exactly 0 below -kExpLimit, and NaN for NaN.
inline Vec exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Vec power = shifted - rounder;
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
  const Vec magnitude = x < 0.f ? -x : x;
  const Vec t = 1.f / multiply_add(magnitude, splat(0.3275911f * 0.70710678f), splat(1));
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
