// bfloat16 weights in 12 bits each, with nothing lost. Decoding waits on memory, so it gains what the bytes lose.
//
// Nearly all of a column's exponents lie within 15 of its largest, so 4 bits hold them. A code is a bfloat16 whose four
// high exponent bits are zero: the weight, scaled down by its column's power of two. The few that do not fit are
// listed beside the panel. Three rows of words hold three inputs' codes, and in their spare bits, a fourth's.

struct CompactHeader {
  Half scales[kPanelColumns];  // bfloat16, which undo the column's scale and the boost
  const Outlier* outliers;
  i64 count, padding[6];
};

constexpr int kGroupInputs = 4, kGroupBytes = 3 * kWordRowBytes;
constexpr int kExponents = 15, kHighestExponent = 200;
constexpr int kBoostExponent = 64;  // inputs are scaled up, so that products with such small codes stay normal numbers
constexpr float kBoost = 0x1p64f;
constexpr std::uint32_t kCodeBits = 0x87ff;

inline i64 compact_bytes(i64 inputs) { return sizeof(CompactHeader) + ceil_div(inputs, kGroupInputs) * kGroupBytes; }

// The spare bits of both halves of three words, as two codes. Works on one word or on a vector of them.
template <class Words>
inline Words gather_fourth(Words a, Words b, Words c) {
  return ((a << 1) & 0x80008000u) | ((a >> 3) & 0x07000700u) | ((b >> 7) & 0x00f000f0u) | ((c >> 11) & 0x000f000fu);
}

// Both halves' codes for one input of a group.
inline void read_codes(const Bits (&words)[3], int input, Vec& low, Vec& high) {
  if (input < 3) {
    low = Vec((words[input] << 16) & (kCodeBits << 16));
    high = Vec(words[input] & (kCodeBits << 16));
  } else {
    const Bits pairs = gather_fourth(words[0], words[1], words[2]);
    low = Vec(pairs << 16);
    high = Vec(pairs & 0xffff0000u);
  }
}

// Adds the products of so many inputs, for some columns. `ahead` is fetched as it goes, at `Pace` bytes a group.
template <int Rows, int Vectors, int Pace>
__attribute__((always_inline)) inline void add_compact(TileSums<Rows, Vectors>& pass, const float* chunk,
                                                       const char* group, i64 inputs, const char* ahead) {
  constexpr bool kHasSpareRegisters = (2 * Rows + 3) * Vectors <= kAccumulators;
  for (; inputs > 0; inputs -= kChunk, chunk += kRows * kChunk) {
    const float* end = chunk + std::min<i64>(kChunk, inputs);
    for (const float* x = chunk; x < end; x += kGroupInputs, group += kGroupBytes, ahead += Pace) {
      VLM_UNROLL for (int at = 0; at < Pace; at += 64) __builtin_prefetch(ahead + at);
      Bits words[Vectors][3];
      VLM_UNROLL for (int row = 0; row < 3; ++row) {
        VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
          const char* from = group + row * kWordRowBytes + 4 * v * kLanes;
          words[v][row] = kHasSpareRegisters ? load_once(from) : Bits(load(from));
        }
      }
      VLM_UNROLL for (int input = 0; input < kGroupInputs; ++input) {
        Vec low_codes[Vectors], high_codes[Vectors];
        VLM_UNROLL for (int v = 0; v < Vectors; ++v) read_codes(words[v], input, low_codes[v], high_codes[v]);
        pass.add(x + input, low_codes, high_codes);
      }
    }
  }
}

template <int Rows>
__attribute__((noinline)) void multiply_compact(const float* tile, const char* panel, i64 inputs, float* sums) {
  constexpr int kVectors = vectors_per_pass(Rows == 3 ? 4 : Rows);  // three would leave no register for the codes
  constexpr int kPasses = kHalfPanel / kLanes / kVectors;
  const char* codes = panel + sizeof(CompactHeader);
  if constexpr (kPasses == 1 || Rows == kRows) {
    for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
      TileSums<Rows, kVectors> pass;
      add_compact<Rows, kVectors, kGroupBytes>(pass, tile, codes + 4 * lane, inputs, codes + kPrefetchBytes);
      pass.write(sums + lane);
    }
  } else {
    // A few rows, such as a draft's, still wait on memory. So the passes take turns, and each fetches its share.
    constexpr i64 kTurn = 4 * kChunk, kTurnBytes = kTurn / kGroupInputs * kGroupBytes;
    VLM_UNROLL for (int i = 0; i < Rows * kPanelColumns; i += kLanes) store(sums + i, Vec{});
    const char* ahead = codes + kPrefetchBytes + kTurnBytes - kTurnBytes / kPasses;
    for (; inputs > 0; inputs -= kTurn, tile += kRows * kTurn, codes += kTurnBytes) {
      VLM_PRAGMA(GCC unroll 1) for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
        TileSums<Rows, kVectors> pass;
        pass.read(sums + lane);
        add_compact<Rows, kVectors, kGroupBytes / kPasses>(pass, tile, codes + 4 * lane, std::min(kTurn, inputs), ahead);
        pass.write(sums + lane);
        ahead += kTurnBytes / kPasses;
      }
    }
  }
}

// To a bfloat16 panel of the codes, which pays once many tiles use it.
inline void expand_compact(const char* panel, i64 inputs, float* to) {
  const char* group = panel + sizeof(CompactHeader);
  for (i64 left = inputs; left > 0; left -= kGroupInputs, group += kGroupBytes, to += kGroupInputs * kHalfPanel) {
    for (int row = 0; row < 3; ++row) __builtin_prefetch(group + kPrefetchBytes + row * kWordRowBytes);
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      Bits words[3];
      VLM_UNROLL for (int row = 0; row < 3; ++row) {
        words[row] = Bits(load(group + row * kWordRowBytes + 4 * lane));
        store(to + row * kHalfPanel + lane, Vec(words[row] & (kCodeBits << 16 | kCodeBits)));
      }
      store(to + 3 * kHalfPanel + lane, Vec(gather_fourth(words[0], words[1], words[2])));
    }
  }
}

// From sums of codes to sums of weights.
inline void restore_sums(const CompactHeader& header, const float* tile, int rows, float* sums) {
  for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
    Vec low, high;
    load_weights<kBfloat16>(reinterpret_cast<const char*>(header.scales), lane, low, high);
    for (float* row = sums + lane; row < sums + rows * kPanelColumns; row += kPanelColumns) {
      store(row, load(row) * low);
      store(row + kHalfPanel, load(row + kHalfPanel) * high);
    }
  }
  for (const Outlier* outlier = header.outliers; outlier < header.outliers + header.count; ++outlier) {
    const i64 input = outlier->place / kPanelColumns, column = outlier->place % kPanelColumns;
    const float* x = tile + input / kChunk * kRows * kChunk + input % kChunk;
    for (int row = 0; row < rows; ++row) {
      sums[row * kPanelColumns + column] += x[row * kChunk] / kBoost * outlier->weight;
    }
  }
}

inline int exponent_of(Half weight) { return weight >> 7 & 255; }

inline bool is_outlier(Half weight, int shift) {
  return (weight & 0x7fff) != 0 && Half(exponent_of(weight) - shift - 1) >= kExponents;
}

// Writes a column's codes and scale, and returns how many of its weights are outliers.
inline i64 compact_column(const Half* __restrict weights, i64 inputs, int column, char* panel, int& shift) {
  Half top = kExponents, outliers[kChunk] = {};
  for (i64 i = 0; i < inputs; ++i) {
    const Half exponent = exponent_of(weights[i]);
    top = std::max<Half>(top, exponent > kHighestExponent ? 0 : exponent);
  }
  const int own_shift = shift = top - kExponents;
  reinterpret_cast<CompactHeader*>(panel)->scales[slot_of(column)] = (127 + shift - kBoostExponent) << 7;
  Half* to = reinterpret_cast<Half*>(panel + sizeof(CompactHeader)) + slot_of(column);
  for (i64 start = 0; start < inputs; start += kChunk) {
    const i64 count = std::min<i64>(kChunk, inputs - start);
    Half codes[kChunk] = {};
    for (i64 i = 0; i < count; ++i) {
      const Half weight = weights[start + i];
      const bool fits = Half(exponent_of(weight) - own_shift - 1) < kExponents;
      codes[i] = fits ? weight - (own_shift << 7) : weight & 0x8000;
      outliers[i] += !fits & ((weight & 0x7fff) != 0);
    }
    for (i64 i = 0; i < count; i += kGroupInputs, to += 3 * kPanelColumns) {
      const Half fourth = codes[i + 3];
      to[0] = codes[i] | (fourth & 0x8000) >> 1 | (fourth & 0x0700) << 3;
      to[kPanelColumns] = codes[i + 1] | (fourth & 0x00f0) << 7;
      to[2 * kPanelColumns] = codes[i + 2] | (fourth & 0x000f) << 11;
    }
  }
  i64 total = 0;
  for (const Half count : outliers) total += count;
  return total;
}

// A panel takes its stretch of the list from `used`. Past the capacity it writes none, and the caller gives up.
inline void compact_panel(const CompactArguments& args, i64 index, std::atomic<i64>& used) {
  const Matrix& matrix = args.matrix;
  char* panel = const_cast<char*>(static_cast<const char*>(matrix.panels)) + index * compact_bytes(matrix.inputs);
  const Half* columns[kPanelColumns] = {};  // those with outliers
  int shifts[kPanelColumns];
  i64 count = 0;
  for (int column = 0; column < kPanelColumns; ++column) {
    const i64 row = stored_row(matrix, index, column);
    if (row < 0) continue;
    const Half* weights = args.weights + row * matrix.inputs;
    const i64 outliers = compact_column(weights, matrix.inputs, column, panel, shifts[column]);
    if (outliers) columns[column] = weights;
    count += outliers;
  }
  const i64 first = used.fetch_add(count);
  if (first + count > args.capacity) return;
  auto& header = *reinterpret_cast<CompactHeader*>(panel);
  Outlier* next = args.outliers + first;
  header.outliers = next;
  header.count = count;
  for (int column = 0; column < kPanelColumns; ++column) {
    for (i64 i = 0; columns[column] && i < matrix.inputs; ++i) {
      if (!is_outlier(columns[column][i], shifts[column])) continue;
      *next++ = {std::int32_t(i * kPanelColumns + column), widen(columns[column][i])};
    }
  }
}

void compact(const CompactArguments& args, const Threads& threads) {
  std::atomic<i64> used{0};
  run_team(threads, [&](Worker& worker) {
    worker.share(panel_count(args.matrix), [&](i64 panel) { compact_panel(args, panel, used); });
  });
  *args.used = used;
}

// One output's weights, from its panel.
inline void read_compact_column(const char* panel, i64 inputs, int column, float* to) {
  const auto& header = *reinterpret_cast<const CompactHeader*>(panel);
  const float scale = widen(header.scales[slot_of(column)]);
  const Half* codes = reinterpret_cast<const Half*>(&header + 1) + slot_of(column);
  for (i64 first = 0; first < inputs; first += kGroupInputs, codes += 3 * kPanelColumns) {
    const std::uint32_t a = codes[0], b = codes[kPanelColumns], c = codes[2 * kPanelColumns];
    const std::uint32_t four[] = {a & kCodeBits, b & kCodeBits, c & kCodeBits, gather_fourth(a, b, c)};
    VLM_UNROLL for (int i = 0; i < kGroupInputs; ++i) {
      if (first + i < inputs) to[first + i] = widen(four[i]) * kBoost * scale;
    }
  }
  for (const Outlier* outlier = header.outliers; outlier < header.outliers + header.count; ++outlier) {
    if (outlier->place % kPanelColumns == column) to[outlier->place / kPanelColumns] = outlier->weight;
  }
}
