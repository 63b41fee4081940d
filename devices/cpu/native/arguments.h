// What Python hands to the kernels. Every field is 8 bytes wide; abi.py mirrors these structs field by field.
#pragma once

#include <cstdint>

namespace vlm {

using i64 = std::int64_t;

constexpr int kPanelColumns = 32;
constexpr int kPageTokens = 16;

enum Format : i64 { kFloat32, kFloat16, kBfloat16, kInt8, kInt4, kCompact };

// Weights as [panel][input][32 columns], so that a panel is read front to back. bfloat16 stores columns c and c + 16
// side by side, which a shift and a mask then widen. A gated panel holds 16 gate columns and their 16 up columns.
//
// Quantised panels come in groups of 64 inputs: a bfloat16 row of scales, for 4 bits one of offsets, then rows of 16
// words. Word c holds the signed codes of columns c and c + 16 for one input after another, from the low bits up.
// compact.h describes the 12-bit panels.
struct Matrix {
  const void* panels;
  const float* bias;  // [panel][32], or null
  i64 inputs, outputs;
  Format format;
  i64 gated;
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

// Reads a compact matrix's weights back, as an embedding.
struct RowsArguments {
  Matrix matrix;
  const i64* indices;
  float* out;
  i64 count;
};

// x * sigmoid(linear * x + cubic * x^3) covers SiLU, quick GELU and tanh GELU. linear == 0 means no activation.
struct Activation {
  double linear, cubic;
};

struct Norm {
  const float* weight;  // null means no norm
  const float* bias;    // null means an RMS norm. Otherwise it is a layer norm, which only `linear` takes
  double eps;
};

// y (+)= activation(norm(x) * matrix + bias)
struct LinearArguments {
  Matrix matrix;
  Norm norm;
  Activation activation;
  const float* x;
  float* y;
  i64 rows, accumulate;
};

// The sequences of one step, packed. Sequence s brings tokens [query_starts[s], query_starts[s + 1]), which are the
// last of its lengths[s] tokens, and owns blocks[table_starts[s]...].
struct Batch {
  i64 sequences;
  const i64 *query_starts, *lengths, *table_starts, *blocks;
};

// One layer of one block is [kv head][page], and a page is keys [head size][16] then values [16][padded head size].
struct Cache {
  float* data;
  i64 block_size, block_stride, layer_stride;
};

struct Heads {
  i64 query, kv, size;
  double scale;
};

struct HeadRows {
  float* data;
  i64 token_stride, head_stride;
};

// Writes k and v to the cache, then attends. With norms or angles, q and k are changed in place first.
struct AttentionArguments {
  HeadRows q, k, v;
  float* out;
  Heads heads;
  Norm q_norm, k_norm;
  const float *cos, *sin;  // [token][head size], or null
  Batch batch;
  Cache cache;
  i64 causal, window;  // window 0 means the whole sequence
};

struct Layer {
  Norm attention_norm, q_norm, k_norm, mlp_norm;
  Matrix qkv, out, gate_up, down;
  i64 window;
};

struct DecoderArguments {
  const Layer* layers;
  i64 layer_count;
  i64 first_half, end_half;  // what to run: half 2i is layer i's attention, and half 2i + 1 its MLP
  i64 partial;               // leave the half's output in `hidden`, without the residual that another rank adds
  float* hidden;  // updated in place
  Heads heads;
  Activation activation;
  const float *cos, *sin;
  Batch batch;
  Cache cache;
};

// Does this many floating-point operations in registers, and reads this much memory, as fast as the CPU can.
struct ProbeArguments {
  const char* memory;
  float* result;
  i64 operations, bytes;
};

}  // namespace vlm
