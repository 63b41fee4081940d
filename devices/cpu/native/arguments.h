// What Python hands to the kernels. Every field is 8 bytes wide; abi.py mirrors these structs field by field.
#pragma once

#include <cstdint>

namespace vlm {

using i64 = std::int64_t;

constexpr int kPanelColumns = 32;
constexpr int kPageTokens = 16;

enum Format : i64 { kFloat32, kFloat16, kBfloat16, kInt8, kInt4, kCompact, kFloat8, kInteger8, kInteger4, kInteger6 };

// Weights as [panel][input][32 columns], so that a panel is read front to back. bfloat16 stores columns c and c + 16
// side by side, which a shift and a mask then widen. A gated panel holds 16 gate columns and their 16 up columns.
//
// Quantised panels come in groups of inputs: a row of scales, perhaps one of zero points, then rows of 16 words. Word c
// holds the signed codes of columns c and c + 16 for one input after another, from the low bits up.
// compact.h describes the 12-bit panels, and rounding.h those for integer arithmetic.
struct Matrix {
  const void* panels;
  const float* bias;  // [panel][32], or null
  i64 inputs, outputs;
  Format format;
  i64 gated;
  i64 group;  // a multiple of 16
  Format scale_format;
  i64 has_zeros;
  const std::int32_t* order;  // null, or for each input its place in a row of `width` values. `width` itself means 0
  i64 width;
  i64 narrows_rows;  // whether rows are rounded to bfloat16, and multiplied with bfloat16 panels as such
  // For integer arithmetic only.
  i64 run;             // 32 or 64: the inputs of a row that share a scale. `group` is a multiple of it
  i64 is_rotated;      // whether each run of the weights went through a Hadamard rotation
  double input_limit;  // on the norm of half a run's codes
};

// Fills the matrix's zeroed panels for integer arithmetic, from rows of floating-point weights.
struct RoundArguments {
  Matrix matrix;
  const void* weights;
  Format format;
};

struct Outlier {
  std::int32_t place;  // input * 32 + column
  float weight;
};

// Fills the matrix's zeroed panels from bfloat16 rows. They are of no use if `used` comes back above `capacity`.
struct CompactArguments {
  Matrix matrix;
  const std::uint16_t* weights;
  Outlier* outliers;
  i64 capacity;
  i64* used;
};

// Reads a matrix's weights back, as an embedding.
struct RowsArguments {
  Matrix matrix;
  const i64* indices;
  float* out;
  i64 count;
};

// x * sigmoid(linear * x + cubic * x^3) covers SiLU, quick GELU and tanh GELU. linear == 0 means no activation.
struct Activation {
  double linear, cubic;
  i64 is_exact_gelu;
};

struct Norm {
  const float* weight;  // null means no norm
  const float* bias;    // null means an RMS norm. Otherwise it is a layer norm, which only `linear` takes
  double eps;
};

struct Rows {
  float* data;  // null where the rows are optional, and absent
  i64 stride;

  float* operator[](i64 row) const { return data + row * stride; }
};

// y (+)= activation(norm(x) * matrix + bias + plus) * times. For a gated matrix, `plus` has the gate, then the rest.
struct LinearArguments {
  Matrix matrix;
  Norm norm;
  Activation activation;
  const float* x;
  Rows y, plus, times;
  i64 rows, accumulate;
};

// An output layer, with a copy in 6 bits. For each output, `errors` has the copy's distance from it and `norms` its length.
struct ShortlistArguments {
  LinearArguments linear;
  Matrix rough;
  float *errors, *norms;
  i64* exact_panels;  // how many had to be computed, over all the rows
};

// The work around a bfloat16 product of torch's, for `count` panels from `first`. Columns are in the panels' order.
struct BridgeArguments {
  LinearArguments linear;
  i64 first, count;
  std::uint16_t *x, *weights, *sums;  // [rows][inputs], [inputs][count * 32] and [rows][count * 32]
};

// The sequences of one step, packed. Sequence s brings tokens [query_starts[s], query_starts[s + 1]), which are the
// last of its lengths[s] tokens, and owns blocks[table_starts[s]...].
struct Batch {
  i64 sequences;
  const i64 *query_starts, *lengths, *table_starts, *blocks;
};

// One layer of one block is [kv head][page], and a page is keys [head size][16] then values [16][padded head size].
// In kInt8, the 16 keys' scales and the 16 values' follow.
struct Cache {
  float* data;
  i64 block_size, block_stride;  // the stride counts floats, whatever the format
  Format format;
};

struct Heads {
  i64 query, kv, size;
  double scale;
};

struct HeadRows {
  float* data;
  i64 token_stride, head_stride;
};

struct Rotation {
  Rows cos, sin;
};

// Writes any k and v to the cache, then attends. With norms or angles, q, k and v are changed in place first.
struct AttentionArguments {
  HeadRows q, k, v, gate;  // the output is multiplied by the sigmoid of any gate
  float* out;
  Heads heads;
  Norm q_norm, k_norm, v_norm;
  Rotation q_rotation, k_rotation;
  Batch batch;
  Cache cache;
  i64 causal, window;  // window 0 means the whole sequence
  const i64* ends;     // null, or for each token the position after the last that it sees
};

// The operations of a decoder. They hold all that stays the same from step to step.
enum Kind : i64 { kLinear, kAttention, kDeltaRule, kExperts, kLowRank, kCombine };

struct Operation {
  Kind kind;
  const void* arguments;
};

struct LayerAttention {
  AttentionArguments attention;
  i64 plan;  // layers with the same heads share one
  i64 has_window_blocks, sees_ahead;
};

// A slot of `states` holds the convolution's last inputs [taps - 1][channels], then for each value head its matrix, as
// [strip of 32 columns][key size][32].
struct DeltaRuleArguments {
  Rows qkvz, rates, mixed, out;
  i64 key_heads, value_heads, key_size, value_size, taps;
  const float *convolution, *decay, *time_bias;  // [taps][channels]; one for each value head
  Norm norm;
  Rows states;
};

// y (+)= the weighted sum of each token's best experts.
struct ExpertsArguments {
  const Matrix *gate_up, *down;
  i64 experts, chosen, normalises;
  const float* scales;  // null, or one for each expert
  Norm norm;
  Activation activation;
  const float* x;
  Rows logits, y;
  i64 accumulate;
};

// y = norm(x) * down * up, with the matrices of each token's adapter.
struct LowRankArguments {
  const Matrix *down, *up;
  Norm norm;
  const float* x;
  Rows middle, y;
};

// y = ((y +) norm(x) * sigmoid(gate)) * scale
struct CombineArguments {
  Rows x, y, gate;
  i64 width;
  Norm norm;
  double scale;
  i64 accumulate;
};

struct DecoderArguments {
  const Operation* operations;
  i64 count;
  Batch batch;
  const i64* window_blocks;  // a second table, laid out as batch.blocks is
  const i64* ends;
  const i64* states;    // for each sequence, the slot to read and the slot to write
  const i64* adapters;  // for each sequence
  const i64* token_states;  // null, or for each token the slot to write, in place of its sequence's
};

// Does this many floating-point operations in registers, and reads this much memory, as fast as the CPU can.
struct ProbeArguments {
  const char* memory;
  float* result;
  i64 operations, bytes, integer_operations, bfloat16_operations;
};

}  // namespace vlm
