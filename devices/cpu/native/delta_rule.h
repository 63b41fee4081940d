// The gated delta rule, with the short convolution before it and the gated norm after it.
//
// A head's columns do not affect each other. So a strip of them stays in L1 while all the step's tokens go by, which
// takes less arithmetic than the matrix form, and gives the same bits however a prompt is chunked.

constexpr i64 kStrip = 32, kSlabTokens = 64;

inline i64 channel_count(const DeltaRuleArguments& args) {
  return 2 * args.key_heads * args.key_size + args.value_heads * args.value_size;
}

struct Recurrence {
  i64 first_token, tokens;
  const float* source;  // null at the start of a sequence
  float* target;        // it may be the source
};

// The convolution and SiLU, for the channels [begin, end).
inline void convolve(const DeltaRuleArguments& args, const Recurrence& sequence, i64 begin, i64 end) {
  const i64 channels = channel_count(args), past = args.taps - 1;
  const auto input = [&](i64 token, i64 channel) {
    if (token >= 0) return load_some(args.qkvz[sequence.first_token + token] + channel, end - channel);
    return sequence.source ? load_some(sequence.source + (past + token) * channels + channel, end - channel) : Vec{};
  };
  for (i64 token = 0; token < sequence.tokens; ++token) {
    for (i64 channel = begin; channel < end; channel += kLanes) {
      Vec sum{};
      for (i64 tap = 0; tap < args.taps; ++tap) {
        const Vec weight = load_some(args.convolution + tap * channels + channel, end - channel);
        sum = multiply_add(weight, input(token - past + tap, channel), sum);
      }
      store_some(args.mixed[sequence.first_token + token] + channel, sum * sigmoid(sum), end - channel);
    }
  }
  for (i64 row = 0; row < past; ++row) {  // each row comes from a later one, so this works in place
    for (i64 channel = begin; channel < end; channel += kLanes) {
      store_some(sequence.target + row * channels + channel, input(sequence.tokens - past + row, channel), end - channel);
    }
  }
}

inline void scale_to_length(float* x, i64 size, float length) {
  const float scale = length * inverse_rms(x, size, 1e-6 / size) / std::sqrt(float(size));
  for (i64 i = 0; i < size; ++i) x[i] *= scale;
}

// One token on one strip: state = decay * state + k (beta * (v - decay * k . state)), and out = q . state.
inline void update_strip(const float* from, float* to, const float* q, const float* k, const float* v, i64 key_size,
                         i64 columns, float decay, float beta, float* out) {
  constexpr int kVectors = kStrip / kLanes;
  Vec change[kVectors] = {}, read[kVectors] = {};
  for (i64 i = 0; i < key_size; ++i) {
    __builtin_prefetch(from + (i + key_size) * kStrip);
    __builtin_prefetch(from + (i + key_size) * kStrip + kStrip / 2);
    VLM_UNROLL for (int c = 0; c < kVectors; ++c) {
      change[c] = multiply_add(splat(k[i]), load(from + i * kStrip + c * kLanes), change[c]);
    }
  }
  VLM_UNROLL for (int c = 0; c < kVectors; ++c) {
    const Vec wanted = c * kLanes < columns ? load_some(v + c * kLanes, columns - c * kLanes) : Vec{};
    change[c] = (wanted - change[c] * decay) * beta;
  }
  for (i64 i = 0; i < key_size; ++i) {
    VLM_UNROLL for (int c = 0; c < kVectors; ++c) {
      const Vec state = multiply_add(splat(k[i]), change[c], load(from + i * kStrip + c * kLanes) * decay);
      store(to + i * kStrip + c * kLanes, state);
      read[c] = multiply_add(splat(q[i]), state, read[c]);
    }
  }
  VLM_UNROLL for (int c = 0; c < kVectors; ++c) {
    if (c * kLanes < columns) store_some(out + c * kLanes, read[c], columns - c * kLanes);
  }
}

inline void recur(const DeltaRuleArguments& args, const Recurrence& sequence, i64 head) {
  const i64 keys = args.key_heads * args.key_size, size = args.value_size, channels = channel_count(args);
  const i64 floats = args.key_size * round_up(size, kStrip);
  const i64 offset = round_up((args.taps - 1) * channels, kStrip) + head * floats;
  const i64 key_offset = head / (args.value_heads / args.key_heads) * args.key_size;
  float* target = sequence.target + offset;
  if (!sequence.source) std::fill(target, target + floats, 0.f);
  const float* source = sequence.source ? sequence.source + offset : target;
  for (i64 slab = 0; slab < sequence.tokens; slab += kSlabTokens, source = target) {
    const i64 first = sequence.first_token + slab, count = std::min(kSlabTokens, sequence.tokens - slab);
    float decays[kSlabTokens], betas[kSlabTokens];
    for (i64 t = 0; t < count; ++t) {
      const float* rates = args.rates[first + t];
      const float time = rates[args.value_heads + head] + args.time_bias[head];
      decays[t] = exponential(splat(args.decay[head] * (time > 20 ? time : std::log1p(std::exp(time)))))[0];
      betas[t] = sigmoid(rates[head]);
    }
    for (i64 column = 0; column < size; column += kStrip) {
      for (i64 t = 0, strip = column * args.key_size; t < count; ++t) {
        const float *mixed = args.mixed[first + t], *q = mixed + key_offset;
        update_strip((t ? target : source) + strip, target + strip, q, q + keys, mixed + 2 * keys + head * size + column,
                     args.key_size, size - column, decays[t], betas[t], args.out[first + t] + head * size + column);
      }
    }
    for (i64 t = 0; t < count; ++t) {
      float* out = args.out[first + t] + head * size;
      normalise_in_place(out, size, args.norm);
      for (i64 i = 0; i < size; i += kLanes) {
        const Vec gate = load_some(args.qkvz[first + t] + channels + head * size + i, size - i);
        store_some(out + i, load_some(out + i, size - i) * gate * sigmoid(gate), size - i);
      }
    }
  }
}

inline void run_delta_rule(Worker& worker, const DeltaRuleArguments& args, const Batch& batch, const i64* slots,
                           const i64* token_slots) {
  // Calls the body on a sequence's tokens: all at once, or one by one if each leaves a state.
  const auto in_turn = [&](i64 index, auto body) {
    const i64 first = batch.query_starts[index], end = batch.query_starts[index + 1];
    const float* source = end - first < batch.lengths[index] ? args.states[slots[2 * index]] : nullptr;
    if (!token_slots) return body(Recurrence{first, end - first, source, args.states[slots[2 * index + 1]]});
    for (i64 token = first; token < end; source = args.states[token_slots[token++]]) {
      body(Recurrence{token, 1, source, args.states[token_slots[token]]});
    }
  };
  // An item is one key head's queries and keys, and the values of the heads that share it.
  const i64 keys = args.key_heads * args.key_size, values = args.value_heads / args.key_heads * args.value_size;
  worker.share(batch.sequences * args.key_heads, [&](i64 item) {
    const i64 head = item % args.key_heads, q = head * args.key_size, v = 2 * keys + head * values;
    in_turn(item / args.key_heads, [&](const Recurrence& own) {
      convolve(args, own, q, q + args.key_size);
      convolve(args, own, keys + q, keys + q + args.key_size);
      convolve(args, own, v, v + values);
      for (i64 token = own.first_token; token < own.first_token + own.tokens; ++token) {
        scale_to_length(args.mixed[token] + q, args.key_size, 1 / std::sqrt(float(args.key_size)));
        scale_to_length(args.mixed[token] + keys + q, args.key_size, 1);
      }
    });
  });
  worker.share(batch.sequences * args.value_heads, [&](i64 item) {
    in_turn(item / args.value_heads, [&](const Recurrence& own) { recur(args, own, item % args.value_heads); });
  });
}
