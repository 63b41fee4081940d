// Panels of 8-bit and 4-bit codes.

constexpr bool is_quantised(Format format) { return format == kInt8 || format == kInt4; }
constexpr int code_bits(Format format) { return format == kInt8 ? 8 : 4; }
constexpr int header_bytes(Format format) { return kWordRowBytes * (format == kInt8 ? 1 : 2); }
constexpr int group_bytes(Format format) {
  return header_bytes(format) + kChunk * kPanelColumns * code_bits(format) / 8;
}

using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));

// The weights of one group, for kLanes columns of both halves.
template <Format F>
struct Codes {
  static constexpr int kBits = code_bits(F), kInputsPerWord = 16 / kBits;
  Vec scales[2], offsets[2];

  void read_header(const char* group, int lane) {
    load_weights<kBfloat16>(group, lane, scales[0], scales[1]);
    if constexpr (F == kInt4) load_weights<kBfloat16>(group + kWordRowBytes, lane, offsets[0], offsets[1]);
  }

  Vec weights(Bits words, int input, int half) const {
    const Signed codes = Signed(words << (32 - kBits * (2 * input + half + 1))) >> (32 - kBits);
    const Vec values = __builtin_convertvector(codes, Vec);
    if constexpr (F == kInt4) return multiply_add(values, scales[half], offsets[half]);
    return values * scales[half];
  }
};

// The same chain of multiply-adds as on the expanded weights, so the two ways agree to the bit.
template <int Rows, Format F>
__attribute__((noinline)) void multiply_codes(const float* tile, const char* panel, i64 inputs, float* sums) {
  constexpr int kVectors = Rows == 1 ? std::min(2, kHalfPanel / kLanes) : 1;
  for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
    TileSums<Rows, kVectors> pass;
    const char* group = panel;
    const float* chunk = tile;
    for (i64 left = inputs; left > 0; left -= kChunk, chunk += kRows * kChunk, group += group_bytes(F)) {
      Codes<F> codes[kVectors];
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) codes[v].read_header(group, lane + v * kLanes);
      const char* words = group + header_bytes(F);
      for (const float* x = chunk; x < chunk + kChunk; x += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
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
inline void expand_panel(const char* group, i64 inputs, float* to) {
  for (i64 left = inputs; left > 0; left -= kChunk, group += group_bytes(F), to += kChunk * kPanelColumns) {
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      Codes<F> codes;
      codes.read_header(group, lane);
      const char* words = group + header_bytes(F) + 4 * lane;
      for (int first = 0; first < kChunk; first += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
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
