// A tile of rounded rows times a panel of integer codes. rounding.h has both layouts.
//
// It is included once for each kind of instruction, after these are defined:
//   dot(sums, weights, inputs)  adds the products of each word's unsigned and signed bytes to its sums
//   whole_sums(sums)            makes each word one 32-bit sum
//   kSumBits                    32, or 16 if a word holds two sums
//   kWeightBias                 what `dot` itself takes from each weight

// A vector of words, each with the codes of the four inputs from 4 * `step` on.
template <Format F>
__attribute__((always_inline)) inline Bits load_codes(const char* words, unsigned step) {
  const auto row = [&](int index) { return load_once(words + index * kCodeRowBytes); };
  if (F == kInteger8) return row(step);
  if (F == kInteger4) return row(step / 2) >> 4 * (step % 2) & 0x0f0f0f0fu;
  const int first = step / 4 * 3;
  if (step % 4 < 3) return row(first + step % 4) & 0x3f3f3f3fu;
  return (row(first) >> 6 & 0x03030303u) | (row(first + 1) >> 4 & 0x0c0c0c0cu) | (row(first + 2) >> 2 & 0x30303030u);
}

// Adds one run's products to `before`, into `sums`, for `Vectors` vectors of each half panel.
template <int Rows, int Run, Format F, int Vectors>
__attribute__((always_inline)) inline void add_run(const RoundedRun<Run>* rows, const char* words,
                                                   const Codes<kInt8>* header, bool has_zeros,
                                                   const float* before, float* sums) {
  Bits totals[Rows][Vectors][2];
  VLM_UNROLL for (int row = 0; row < Rows; ++row) {
    const Bits start = kSumBits == 16 ? repeated(&rows[row].narrow_start)
                                      : repeated(&rows[row].total) * std::uint32_t(kWeightBias - code_bias(F));
    VLM_UNROLL for (int v = 0; v < Vectors; ++v) totals[row][v][0] = totals[row][v][1] = start;
  }
  const auto add_step = [&](unsigned step) __attribute__((always_inline)) {
    Bits weights[Vectors][2];
    VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
      VLM_UNROLL for (int half = 0; half < 2; ++half) {
        weights[v][half] = load_codes<F>(words + 4 * (half * kHalfPanel + v * kLanes), step);
      }
    }
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      const Bits inputs = repeated(rows[row].codes + 4 * step);
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        VLM_UNROLL for (int half = 0; half < 2; ++half) {
          // Left to itself, the compiler reorders the additions, and runs out of registers.
          pin(totals[row][v][half] = dot(totals[row][v][half], weights[v][half], inputs));
        }
      }
    }
  };
  // Unrolled by the compiler, or any further, the loop keeps some of its totals in memory.
  constexpr unsigned kSteps = F == kInteger4 && Rows > 4 ? 2 : 4;
  VLM_PRAGMA(GCC unroll 1) for (unsigned turn = 0; turn < Run / 4 / kSteps; ++turn) {
    VLM_UNROLL for (unsigned step = 0; step < kSteps; ++step) add_step(turn * kSteps + step);
  }
  VLM_UNROLL for (int row = 0; row < Rows; ++row) {
    VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
      VLM_UNROLL for (int half = 0; half < 2; ++half) {
        const int at = row * kPanelColumns + half * kHalfPanel + v * kLanes;
        const Vec total = __builtin_convertvector(Signed(whole_sums(totals[row][v][half])), Vec);
        Vec sum = multiply_add(total, header[v].scales[half] * rows[row].scale, load(before + at));
        if (has_zeros) sum = multiply_add(header[v].offsets[half], splat(rows[row].scaled_total), sum);
        store(sums + at, sum);
      }
    }
  }
}

// The first run adds to these. If `sums` were cleared instead, GCC would keep a second copy of them on the stack.
alignas(64) constexpr float kNoSums[kRows * kPanelColumns] = {};

template <int Rows, int Run, Format F, bool HasZeros>
__attribute__((noinline)) void multiply_runs(const void* tile, const char* words, const Matrix& matrix, float* sums) {
  constexpr int kVectors = vectors_per_pass(Rows), kRunBytes = Run * kPanelColumns * code_bits(F) / 8;
  Codes<kInt8> header[kHalfPanel / kLanes] = {};
  const auto* rows = static_cast<const RoundedRun<Run>*>(tile);
  const i64 inputs = matrix.inputs, group = matrix.group, header_size = header_bytes(matrix);
  for (i64 start = 0, group_end = 0; start < inputs; start += Run, rows += kRows, words += kRunBytes) {
    if (start == group_end) {
      VLM_UNROLL for (int v = 0; v < kHalfPanel / kLanes; ++v) header[v].read_header(matrix, words, v * kLanes);
      words += header_size, group_end += group;
    }
    if (Rows < kRows) {  // a lone tile waits on memory. For full ones, linear.h fetches the next panel
      const char* ahead = words + kPrefetchBytes;
      VLM_UNROLL for (int at = 0; at < kRunBytes + kCodeRowBytes; at += 64) __builtin_prefetch(ahead + at);
    }
    const float* before = start ? sums : kNoSums;
    VLM_PRAGMA(GCC unroll 1) for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
      add_run<Rows, Run, F, kVectors>(rows, words + 4 * lane, header + lane / kLanes, HasZeros, before + lane, sums + lane);
    }
  }
}

void multiply_integers(int rows, const void* tile, const char* panel, const Matrix& matrix, float* sums) {
  with_rows(rows, [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    const auto multiply = matrix.format == kInteger4 ? multiply_runs<kCount, 32, kInteger4, true>
                          : matrix.format == kInteger6 ? multiply_runs<kCount, 32, kInteger6, false>
                          : matrix.has_zeros         ? multiply_runs<kCount, 32, kInteger8, true>
                          : matrix.run == 64         ? multiply_runs<kCount, 64, kInteger8, false>
                                                     : multiply_runs<kCount, 32, kInteger8, false>;
    multiply(tile, panel, matrix, sums);
  });
}

// Does so many operations in registers, as fast as the CPU can.
float spin_integers(i64 operations) {
  constexpr int kSums = kAccumulators * 2 / 3;  // with more, the compiler keeps some in memory
  Bits totals[kSums] = {}, weights = Bits{} + 1;
  for (i64 left = operations; left > 0; left -= 8 * kLanes * kSums) {
    VLM_UNROLL for (int i = 0; i < kSums; ++i) pin(weights), pin(totals[i] = dot(totals[i], weights, weights));
  }
  VLM_UNROLL for (int i = 0; i < kSums; ++i) weights += totals[i];
  return weights[0];
}

const Dot kDot{kName, multiply_integers, spin_integers};
