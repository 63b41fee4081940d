// A vision tower's attention in 8-bit or bfloat16 arithmetic. One head's keys and values are rounded as two matrices
// are, and its queries and attention weights as their rows.
//
// Keys and values lose their means first, which leaves less to round. Softmax ignores the keys' mean, and the values'
// is added back.

// 2^x for x <= 0, to one part in 10,000. It stops where squares would turn subnormal.
inline Vec rough_power_of_two(Vec x) {
  x = x < -30.f ? splat(-30) : x;
  const Vec shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  Vec series = splat(0.05517165f);
  for (const float term : {0.24261113f, 0.69326097f, 0.99992806f}) series = multiply_add(series, rest, splat(term));
  return series * Vec(Bits(shifted) << 23);
}

inline Matrix rounded_matrix(i64 inputs, i64 outputs, i64 run, bool is_integer) {
  Matrix matrix{nullptr, nullptr, inputs, outputs, is_integer ? kInteger8 : kBfloat16};
  matrix.narrows_rows = !is_integer;
  matrix.group = matrix.run = run, matrix.scale_format = kBfloat16;
  matrix.is_rotated = true, matrix.input_limit = kNormLimit;
  return matrix;
}

// One head of one image, in one worker's memory.
template <bool IsInteger>
class RoundedHead {
 public:
  RoundedHead(const AttentionArguments& args, i64 length)
      : args_(args),
        size_(args.heads.size),
        width_(round_up(size_, kChunk)),
        length_(length),
        padded_length_(round_up(length, kChunk)),
        keys_(rounded_matrix(size_, padded_length_, size_ % 64 ? 32 : 64, IsInteger)),
        values_(rounded_matrix(padded_length_, size_, 64, IsInteger)) {}

  // Lays its buffers out from `memory`, and returns how many floats they take. It may be null, to ask only that.
  i64 place(float* memory) {
    i64 used = 0;
    const auto take = [&](i64 floats) {
      used += round_up(floats, 16);
      return memory ? memory + used - round_up(floats, 16) : nullptr;
    };
    keys_.panels = take(panel_count(keys_) * panel_bytes(keys_) / 4);
    values_.panels = take(panel_count(values_) * panel_bytes(values_) / 4);
    row_ = take(width_), key_mean_ = take(width_), value_mean_ = take(width_);
    columns_ = take(width_ * kChunk), scores_ = take(kRows * padded_length_);
    tile_ = take(std::max(tile_stride(keys_), tile_stride(values_)));
    return used;
  }

  void round_keys_and_values(i64 first_token, i64 head) {
    std::fill(key_mean_, key_mean_ + size_, 0.f);
    std::fill(value_mean_, value_mean_ + size_, 0.f);
    for (i64 token = first_token; token < first_token + length_; ++token) {
      const float *key = rotated(args_.k, args_.k_rotation, token, head), *value = head_row(args_.v, token, head);
      for (i64 i = 0; i < size_; ++i) key_mean_[i] += key[i], value_mean_[i] += value[i];
    }
    for (i64 i = 0; i < size_; ++i) key_mean_[i] /= length_, value_mean_[i] /= length_;
    for (i64 start = 0; start < length_; start += kChunk) {
      for (i64 at = start; at < start + kChunk; ++at) {
        const i64 token = first_token + std::min(at, length_ - 1);
        float* key = rotated(args_.k, args_.k_rotation, token, head);
        for (i64 i = 0; i < size_; ++i) key[i] -= key_mean_[i];
        round_key(key, at);
        const float* value = head_row(args_.v, token, head);
        for (i64 i = 0; i < size_; ++i) row_[i] = at < length_ ? value[i] - value_mean_[i] : 0;
        round_value(row_, at);
      }
    }
  }

  void attend(i64 first_token, int rows, i64 head) {
    const auto multiply = (IsInteger ? &best_dot() : bfloat16_dot())->multiply;
    const float scale = args_.heads.scale * 1.44269504f;  // for powers of two
    for (int row = 0; row < rows; ++row) {
      float* query = rotated(args_.q, args_.q_rotation, first_token + row, head);
      for (i64 i = 0; i < size_; ++i) query[i] *= scale;
      for (i64 start = 0; start < size_; start += kChunk) round_chunk(query + start, keys_, start, row, tile_);
    }
    const char* panel = panel_at(keys_, 0);
    for (i64 first = 0, bytes = panel_bytes(keys_); first < padded_length_; first += kPanelColumns, panel += bytes) {
      multiply(rows, tile_, panel, keys_, scores_ + first * kRows);
    }
    float totals[kRows];
    for (int row = 0; row < rows; ++row) totals[row] = round_weights(row);
    for (i64 first = 0; first < size_; first += kPanelColumns) {
      multiply(rows, tile_, panel_at(values_, first / kPanelColumns), values_, scores_);
      for (int row = 0; row < rows; ++row) {
        float* out = args_.out + ((first_token + row) * args_.heads.query + head) * size_ + first;
        for (i64 i = 0; i < std::min<i64>(kPanelColumns, size_ - first); ++i) {
          out[i] = scores_[row * kPanelColumns + i] / totals[row] + value_mean_[first + i];
        }
      }
    }
  }

 private:
  void round_key(const float* key, i64 at) {
    char* panel = panel_at(keys_, at / kPanelColumns);
    if (IsInteger) return round_column<kFloat32>(key, keys_, at % kPanelColumns, panel);
    Numbers<kBfloat16>::write(key, size_, reinterpret_cast<Half*>(panel) + slot_of(at % kPanelColumns), kPanelColumns);
  }

  void round_value(const float* value, i64 at) {
    if (IsInteger) {
      for (i64 i = 0; i < width_; ++i) columns_[i * kChunk + at % kChunk] = value[i];
      for (i64 i = 0; (at + 1) % kChunk == 0 && i < round_up(size_, kPanelColumns); ++i) {
        char* group = panel_at(values_, i / kPanelColumns) + at / kChunk * group_bytes(values_);
        round_to_8_bits<kChunk>(columns_ + i * kChunk, true, i % kPanelColumns, group);
      }
      return;
    }
    const i64 input = at - at % kPanelColumns + slot_of(at % kPanelColumns);  // the order that store_pairs leaves
    for (i64 first = 0; first < size_; first += kPanelColumns) {
      store_pairs(value + first, panel_at(values_, first / kPanelColumns) + input * panel_row_bytes(kBfloat16));
    }
  }

  // 32 values as a row of a bfloat16 panel. Ties round away from zero.
  static void store_pairs(const float* values, void* to) {
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      const Bits low = Bits(load(values + lane)) + 0x8000, high = Bits(load(values + kHalfPanel + lane)) + 0x8000;
      store(static_cast<float*>(to) + lane, Vec(low >> 16 | (high & 0xffff0000u)));
    }
  }

  // A copy of a query or a key with its rotary embedding, padded with zeros.
  float* rotated(const HeadRows& rows, const Rotation& rotation, i64 token, i64 head) {
    std::fill(std::copy_n(head_row(rows, token, head), size_, row_), row_ + width_, 0.f);
    rotate_in_place(row_, size_, rotation, token);
    return row_;
  }

  // Turns a row's scores into rounded, unnormalised weights, and returns their sum.
  float round_weights(int row) {
    const auto scores_at = [&](i64 key) {
      return scores_ + (key / kPanelColumns * kRows + row) * kPanelColumns + key % kPanelColumns;
    };
    for (i64 key = length_; key < padded_length_; ++key) *scores_at(key) = -INFINITY;
    Vec peaks[kPanelColumns / kLanes];
    for (Vec& peak : peaks) peak = splat(-INFINITY);
    const float* first = scores_at(0);
    for (i64 key = 0; key < padded_length_; key += kPanelColumns) {
      VLM_UNROLL for (int v = 0; v < kPanelColumns / kLanes; ++v) {
        peaks[v] = larger(peaks[v], load(first + key * kRows + v * kLanes));
      }
    }
    for (const Vec& peak : peaks) peaks[0] = larger(peaks[0], peak);
    const float largest = max_lanes(peaks[0]);
    Vec total{};
    auto* runs = reinterpret_cast<RoundedRun<kChunk>*>(tile_) + row;
    for (i64 start = 0; start < length_; start += kChunk, runs += kRows) {
      alignas(64) float weights[kChunk];
      VLM_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const float* from = first + (start + i / kPanelColumns * kPanelColumns) * kRows + i % kPanelColumns;
        const Vec weight = rough_power_of_two(load(from) - largest);
        store(weights + i, weight), total += weight;
      }
      if (IsInteger) {
        round_run<kChunk>(weights, values_, *runs);
      } else {
        Half* to = reinterpret_cast<Half*>(tile_) + start * kRows + row * kChunk;
        VLM_UNROLL for (int i = 0; i < kChunk; i += kPanelColumns) store_pairs(weights + i, to + i);
      }
    }
    return sum_lanes(total);
  }

  const AttentionArguments& args_;
  const i64 size_, width_, length_, padded_length_;
  Matrix keys_, values_;
  float *row_, *key_mean_, *value_mean_, *columns_, *scores_, *tile_;
};

// Each sequence is an image, whose tokens all see each other. The cache is not used.
template <bool IsInteger>
void rounded_attention(const AttentionArguments& args, const Threads& threads) {
  static thread_local Scratch<float> callers_memory;
  const Batch& batch = args.batch;
  const i64 longest = *std::max_element(batch.lengths, batch.lengths + batch.sequences);
  const i64 floats = RoundedHead<IsInteger>(args, longest).place(nullptr);
  float* memory = callers_memory.reserve(floats * threads.count);
  // Each slice of a head's queries rounds the keys again, so there are no more than the threads need.
  const i64 heads = batch.sequences * args.heads.query, slices = ceil_div(threads.count * 3, heads);
  run_team(threads, [&](Worker& worker) {
    worker.share(heads * slices, [&](i64 item) {
      const i64 slice = item % slices, head = item / slices % args.heads.query;
      const i64 image = item / slices / args.heads.query;
      const i64 first = batch.query_starts[image], length = batch.lengths[image], tiles = ceil_div(length, kRows);
      const i64 begin = slice * tiles / slices * kRows, end = std::min(length, (slice + 1) * tiles / slices * kRows);
      if (begin >= end) return;
      RoundedHead<IsInteger> rounded(args, length);
      rounded.place(memory + worker.id * floats);
      rounded.round_keys_and_values(first, head);
      for (i64 row = begin; row < end; row += kRows) rounded.attend(first + row, std::min<i64>(kRows, end - row), head);
    });
  });
}
