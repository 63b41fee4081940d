// Panels of 8-bit and 4-bit codes.

constexpr bool is_quantised(Format format) { return format == kInt8 || format == kInt4 || format == kFloat8; }
constexpr bool is_integer(Format format) { return format == kInteger8 || format == kInteger4 || format == kInteger6; }
constexpr int code_bits(Format format) {
  return format == kInt4 || format == kInteger4 ? 4 : format == kInteger6 ? 6 : 8;
}

inline i64 header_bytes(const Matrix& matrix) { return panel_row_bytes(matrix.scale_format) * (1 + matrix.has_zeros); }
inline i64 group_bytes(const Matrix& matrix) {
  return header_bytes(matrix) + matrix.group * kPanelColumns * code_bits(matrix.format) / 8;
}
// The most inputs that never straddle two groups, nor two chunks of a tile.
inline i64 run_inputs(const Matrix& matrix) { return std::min<i64>(kChunk, matrix.group & -matrix.group); }

// An e4m3 number in the top byte of each word. Subnormals take no detour through float32's own, which are slow.
inline Vec widen_float8(Bits words) {
  const Vec normal = Vec((words >> 4 & 0x07f00000u) + (120u << 23));
  const Vec subnormal = multiply_add(normal, splat(2), splat(-0x1p-6f));
  return Vec(Bits(subnormal < normal ? subnormal : normal) | (words & 0x80000000u));
}

// The weights of one group, for kLanes columns of both halves.
template <Format F>
struct Codes {
  static constexpr int kBits = code_bits(F), kInputsPerWord = 16 / kBits;
  Vec scales[2], offsets[2];

  template <Format Scales>
  __attribute__((always_inline)) void read_as(const char* group, int lane, bool has_zeros) {
    Vec zeros[2] = {};
    load_weights<Scales>(group, lane, scales[0], scales[1]);
    if (has_zeros) load_weights<Scales>(group + panel_row_bytes(Scales), lane, zeros[0], zeros[1]);
    for (int half = 0; half < 2; ++half) offsets[half] = -zeros[half] * scales[half];
  }

  __attribute__((always_inline)) void read_header(const Matrix& matrix, const char* group, int lane) {
    if (matrix.scale_format == kBfloat16) return read_as<kBfloat16>(group, lane, matrix.has_zeros);
    if (matrix.scale_format == kFloat16) return read_as<kFloat16>(group, lane, matrix.has_zeros);
    read_as<kFloat32>(group, lane, matrix.has_zeros);
  }

  Vec weights(Bits words, int input, int half) const {
    const Bits topmost = words << (32 - kBits * (2 * input + half + 1));
    if constexpr (F == kFloat8) return widen_float8(topmost) * scales[half];
    return multiply_add(__builtin_convertvector(Signed(topmost) >> (32 - kBits), Vec), scales[half], offsets[half]);
  }
};

// The same chain of multiply-adds as on the expanded weights, so the two ways agree to the bit.
template <int Rows, Format F>
__attribute__((noinline)) void multiply_codes(const float* tile, const char* panel, const Matrix& matrix, float* sums) {
  constexpr int kVectors = Rows == 1 ? std::min(2, kHalfPanel / kLanes) : 1;
  const i64 run = run_inputs(matrix);
  for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
    TileSums<Rows, kVectors> pass;
    Codes<F> codes[kVectors] = {};
    const char* words = panel;
    for (i64 start = 0, group_end = 0; start < matrix.inputs; start += run) {
      if (start == group_end) {
        VLM_UNROLL for (int v = 0; v < kVectors; ++v) codes[v].read_header(matrix, words, lane + v * kLanes);
        words += header_bytes(matrix);
        group_end += matrix.group;
      }
      const float* first = tile + start / kChunk * kRows * kChunk + start % kChunk;
      for (const float* x = first; x < first + run; x += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
        __builtin_prefetch(words + kPrefetchBytes);
        Bits word[kVectors];
        VLM_UNROLL for (int v = 0; v < kVectors; ++v) word[v] = load_once(words + 4 * (lane + v * kLanes));
        VLM_UNROLL for (int input = 0; input < Codes<F>::kInputsPerWord; ++input) {
          VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
            VLM_UNROLL for (int half = 0; half < 2; ++half) {
              const Vec weights = codes[v].weights(word[v], input, half);
              VLM_UNROLL for (int row = 0; row < Rows; ++row) {
                Vec& sum = (half ? pass.high : pass.low)[row][v];
                sum = multiply_add(splat(x[row * kChunk + input]), weights, sum);
              }
            }
          }
        }
      }
    }
    pass.write(sums + lane);
  }
}

// To a float32 panel, which pays once several tiles use it.
template <Format F>
inline void expand_panel(const char* group, const Matrix& matrix, float* to) {
  for (i64 start = 0; start < matrix.inputs; start += matrix.group, group += group_bytes(matrix)) {
    const i64 end = std::min(start + matrix.group, matrix.inputs);
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      Codes<F> codes;
      codes.read_header(matrix, group, lane);
      const char* words = group + header_bytes(matrix) + 4 * lane;
      for (i64 first = start; first < end; first += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
        __builtin_prefetch(words + kPrefetchBytes);
        VLM_UNROLL for (int input = 0; input < Codes<F>::kInputsPerWord; ++input) {
          float* row = to + (first + input) * kPanelColumns + lane;
          store(row, codes.weights(Bits(load(words)), input, 0));
          store(row + kHalfPanel, codes.weights(Bits(load(words)), input, 1));
        }
      }
    }
  }
}
