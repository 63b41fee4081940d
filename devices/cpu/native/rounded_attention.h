// A vision tower's attention in 8-bit or bfloat16 arithmetic.
//
// The queries are a panel's columns, and so are their attention weights. Each query then has a lane of its own, and
// neither the softmax nor the rounding needs a sum across a vector. The keys and the transposed values are the rows.
//
// Keys and values lose their means first, which leaves less to round. Softmax ignores the keys' mean, and the values'
// is added back.

constexpr i64 kSegmentKeys = 3 * kChunk;  // whole tiles and whole runs, whose scores stay in L1
constexpr int kPanelVectors = kPanelColumns / kLanes;
static_assert(kSegmentKeys % kRows == 0);

// 2^x for x <= 0, to one part in 10,000. It stops where squares would turn subnormal.
inline Vec rough_power_of_two(Vec x) {
  x = x < -30.f ? splat(-30) : x;
  const Vec shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  Vec series = splat(0.05517165f);
  for (const float term : {0.24261113f, 0.69326097f, 0.99992806f}) series = multiply_add(series, rest, splat(term));
  return series * Vec(Bits(shifted) << 23);
}

inline Matrix rounded_matrix(i64 inputs, i64 run, bool is_integer, bool is_rotated) {
  Matrix matrix{nullptr, nullptr, inputs, kPanelColumns, is_integer ? kInteger8 : kBfloat16};
  matrix.narrows_rows = !is_integer;
  matrix.group = matrix.run = run, matrix.scale_format = kFloat32;
  matrix.is_rotated = is_rotated, matrix.input_limit = kNormLimit;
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
        queries_(rounded_matrix(size_, size_ % 64 ? 32 : 64, IsInteger, true)),
        weights_(rounded_matrix(kSegmentKeys, kChunk, IsInteger, false)),
        key_stride_(tile_stride(queries_)),
        value_stride_(tile_stride(weights_)) {}

  // Lays its buffers out from `memory`, and returns how many floats they take. It may be null, to ask only that.
  i64 place(float* memory) {
    i64 used = 0;
    const auto take = [&](i64 floats) {
      used += round_up(floats, 16);
      return memory ? memory + used - round_up(floats, 16) : nullptr;
    };
    queries_.panels = take(panel_bytes(queries_) / 4), weights_.panels = take(panel_bytes(weights_) / 4);
    key_mean_ = take(width_), value_mean_ = take(width_);
    rows_ = take(kChunk * width_), columns_ = take(width_ * kChunk), scores_ = take(kSegmentKeys * kPanelColumns);
    keys_ = take(ceil_div(length_, kRows) * key_stride_);
    values_ = take(ceil_div(length_, kSegmentKeys) * ceil_div(size_, kRows) * value_stride_);
    return used;
  }

  void round_keys_and_values(i64 first_token, i64 head) {
    find_mean(args_.k, args_.k_rotation, first_token, head, key_mean_);
    for (i64 at = 0; at < length_; ++at) {
      read_row(args_.k, args_.k_rotation, first_token + at, head, rows_, key_mean_);
      for (i64 i = 0; i < size_; i += kChunk) round_chunk(rows_ + i, queries_, i, at % kRows, key_tile(at));
    }
    find_mean(args_.v, {}, first_token, head, value_mean_);
    for (i64 start = 0; start < length_; start += kChunk) {
      const i64 count = std::min<i64>(kChunk, length_ - start);
      for (i64 i = 0; i < count; ++i) read_row(args_.v, {}, first_token + start + i, head, rows_ + i * width_, value_mean_);
      std::fill(rows_ + count * width_, rows_ + kChunk * width_, 0.f);
      transpose(rows_, kChunk, width_, columns_);
      for (i64 i = 0; i < size_; ++i) {
        round_chunk(columns_ + i * kChunk, weights_, start % kSegmentKeys, i % kRows, value_tile(start, i));
      }
    }
  }

  // For up to a panel of queries.
  void attend(i64 first_token, i64 count, i64 head) {
    round_queries(first_token, count, head);
    std::fill(columns_, columns_ + width_ * kPanelColumns, 0.f);
    for (int v = 0; v < kPanelVectors; ++v) peaks_[v] = splat(-INFINITY), totals_[v] = Vec{};
    for (i64 start = 0; start < length_; start += kSegmentKeys) attend_segment(start);
    transpose(columns_, width_, kPanelColumns, rows_);
    for (i64 query = 0; query < count; ++query) {
      float* out = args_.out + ((first_token + query) * args_.heads.query + head) * size_;
      const Vec inverse = splat(1 / totals_[query / kLanes][query % kLanes]);
      for (i64 i = 0; i < size_; i += kLanes) {
        store_some(out + i, multiply_add(load(rows_ + query * width_ + i), inverse, load(value_mean_ + i)), size_ - i);
      }
    }
  }

 private:
  float* key_tile(i64 key) const { return keys_ + key / kRows * key_stride_; }
  float* value_tile(i64 key, i64 channel) const {
    return values_ + (key / kSegmentKeys * ceil_div(size_, kRows) + channel / kRows) * value_stride_;
  }

  // Copies a query, a key or a value with its rotary embedding, less `mean`, and pads it with zeros.
  void read_row(const HeadRows& rows, const Rotation& rotation, i64 token, i64 head, float* to,
                const float* mean = nullptr) const {
    const float* from = head_row(rows, token, head);
    for (i64 i = 0; i < width_; i += kLanes) {
      __builtin_prefetch(from + 8 * rows.token_stride + i);  // a head's rows lie too far apart for the CPU to foresee
      store(to + i, i < size_ ? load_some(from + i, size_ - i) : Vec{});
    }
    rotate_in_place(to, size_, rotation, token);
    for (i64 i = 0; mean && i < size_; i += kLanes) store(to + i, load(to + i) - load(mean + i));
  }

  void find_mean(const HeadRows& rows, const Rotation& rotation, i64 first_token, i64 head, float* mean) {
    std::fill(mean, mean + width_, 0.f);
    for (i64 token = first_token; token < first_token + length_; ++token) {
      read_row(rows, rotation, token, head, rows_);
      for (i64 i = 0; i < size_; i += kLanes) store(mean + i, load(mean + i) + load(rows_ + i));
    }
    for (i64 i = 0; i < size_; ++i) mean[i] /= length_;
  }

  void round_queries(i64 first_token, i64 count, i64 head) {
    for (i64 i = 0; i < count; ++i) read_row(args_.q, args_.q_rotation, first_token + i, head, rows_ + i * width_);
    std::fill(rows_ + count * width_, rows_ + kPanelColumns * width_, 0.f);
    with_run(queries_.run, [&](auto run) {
      const float scale = args_.heads.scale * 1.44269504f / (IsInteger ? run : 1);  // for powers of two
      for (float* at = rows_; at < rows_ + count * width_; at += run) {
        RunValues<run> values(at);
        if (IsInteger) values.rotate();
        for (int v = 0; v < values.kVectors; ++v) store(at + v * kLanes, values.vectors[v] * scale);
      }
    });
    transpose(rows_, kPanelColumns, width_, columns_);
    round_panel(columns_, queries_);
  }

  // Adds a segment's weighted values to `columns_`.
  void attend_segment(i64 start) {
    const auto multiply = (IsInteger ? &best_dot() : bfloat16_dot())->multiply;
    const i64 count = std::min(kSegmentKeys, length_ - start);
    for (i64 key = 0; key < count; key += kRows) {
      const int rows = std::min<i64>(kRows, count - key);
      multiply(rows, key_tile(start + key), panel_at(queries_, 0), queries_, scores_ + key * kPanelColumns);
    }
    Vec shares[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) shares[v] = weigh_keys(scores_ + v * kLanes, count, peaks_[v], totals_[v]);
    Matrix weights = weights_;
    weights.inputs = round_up(count, kChunk);
    std::fill(scores_ + count * kPanelColumns, scores_ + weights.inputs * kPanelColumns, 0.f);
    round_panel(scores_, weights);
    for (i64 channel = 0; channel < size_; channel += kRows) {
      const int rows = std::min<i64>(kRows, size_ - channel);
      multiply(rows, value_tile(start, channel), panel_at(weights, 0), weights, scores_);
      float* mixed = columns_ + channel * kPanelColumns;
      for (int i = 0; i < rows * kPanelColumns; i += kLanes) {
        store(mixed + i, multiply_add(load(mixed + i), shares[i / kLanes % kPanelVectors], load(scores_ + i)));
      }
    }
  }

  // Turns some queries' scores into weights of at most 1. Returns the factor by which the earlier weights shrink.
  static Vec weigh_keys(float* scores, i64 count, Vec& peak, Vec& total) {
    Vec peaks[2] = {peak, peak}, sum{};
    for (i64 key = 0; key < count; key += 2) {
      peaks[0] = larger(peaks[0], load(scores + key * kPanelColumns));
      peaks[1] = larger(peaks[1], load(scores + std::min(key + 1, count - 1) * kPanelColumns));
    }
    const Vec largest = larger(peaks[0], peaks[1]), share = exponential((peak - largest) * 0.69314718f);
    for (float* at = scores; at < scores + count * kPanelColumns; at += kPanelColumns) {
      const Vec weight = rough_power_of_two(load(at) - largest);
      store(at, weight), sum += weight;
    }
    peak = largest, total = multiply_add(total, share, sum);
    return share;
  }

  const AttentionArguments& args_;
  const i64 size_, width_, length_;
  Matrix queries_, weights_;
  const i64 key_stride_, value_stride_;
  float *key_mean_, *value_mean_, *rows_, *columns_, *scores_, *keys_, *values_;
  Vec peaks_[kPanelVectors], totals_[kPanelVectors];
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
      const i64 first = batch.query_starts[image], length = batch.lengths[image];
      const i64 begin = round_up(slice * length / slices, kPanelColumns), end = (slice + 1) * length / slices;
      if (begin >= end) return;
      RoundedHead<IsInteger> rounded(args, length);
      rounded.place(memory + worker.id * floats);
      rounded.round_keys_and_values(first, head);
      for (i64 at = begin; at < end; at += kPanelColumns) {
        rounded.attend(first + at, std::min<i64>(kPanelColumns, length - at), head);
      }
    });
  });
}
