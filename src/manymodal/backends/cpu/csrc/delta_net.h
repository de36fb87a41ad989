// The gated delta net of one value head over one sequence's rows, a token at a time, so that chunking changes no bit.
// The columns of a head's memory do not depend on each other. It is therefore kept as [strip][key][column], and a strip
// stays in the nearest cache while all the rows pass it. Main memory sees one read and one write of it, in order.
#pragma once
#include "norm.h"

namespace manymodal {
namespace {

constexpr int kStripVecs = smaller(kRegisters / 4, kDeltaStrip / kLanes), kStrip = kStripVecs * kLanes;
constexpr float kL2Eps = 1e-6f;
// Less would be lost in rounding, and could make subnormal floats, which are slow.
constexpr float kLeastLogDecay = -50;

class DeltaHead {
 public:
  DeltaHead(const DeltaNet& op, const Segment& segment, int head, float* scratch)
      : op_(op), segment_(segment), head_(head), group_(op.value_heads / op.key_heads), keyed_(2 * op.key_heads * op.key_size),
        qkv_width_(keyed_ + op.value_heads * op.value_size), key_room_(in_strips(op.key_size)), stride_(delta_row_room(op)),
        before_(state(segment.states[0])), after_(state(segment.states[1])), strip_(scratch),
        rows_(scratch + op.key_size * kDeltaStrip) {}

  void run() {
    const int query = head_ / group_ * op_.key_size;
    convolve(query, op_.key_size, query_of(0), head_ % group_ == 0);
    convolve(keyed_ / 2 + query, op_.key_size, key_of(0), head_ % group_ == 0);
    convolve(keyed_ + head_ * op_.value_size, op_.value_size, value_of(0), true);
    for (int row = 0; row < segment_.rows; row++) prepare(row);
    for (int column = 0; column < op_.value_size; column += kStrip) pass_rows(column);
    finish_streaming();
    for (int row = 0; row < segment_.rows; row++) norm_and_gate(row);
  }

 private:
  float* state(int index) const { return index == kNoState ? nullptr : op_.states + index * op_.state_size; }
  const float* in(const Rows& rows, int row) const { return rows.data + (segment_.first_row + row) * rows.stride; }
  // A row's outputs take the place of its values.
  float* query_of(int row) const { return rows_ + row * stride_; }
  float* key_of(int row) const { return query_of(row) + key_room_; }
  float* value_of(int row) const { return key_of(row) + key_room_; }
  float& beta_of(int row) const { return query_of(row + 1)[-2]; }
  float& decay_of(int row) const { return query_of(row + 1)[-1]; }

  // Rows before the first come from the state. Null stands for zeros.
  const float* input(int row, int channel) const {
    if (row >= 0) return in(op_.source, row) + channel;
    return before_ ? before_ + (op_.taps - 1 + row) * qkv_width_ + channel : nullptr;
  }

  void convolve(int channel, int width, float* target, bool keeps_inputs) const {
    const int taps = op_.taps, room = in_strips(width);
    for (int row = 0; row < segment_.rows; row++, target += stride_) {
      for (int i = 0; i < width; i += kSide) __builtin_prefetch(in(op_.source, smaller(row + 4, segment_.rows - 1)) + channel + i);
      for (int i = 0; i < room; i += kLanes) store(target + i, Vec{});
      for (int tap = 0; tap < taps; tap++) {
        const float *x = input(row + tap + 1 - taps, channel), *weights = op_.convolution + tap * qkv_width_ + channel;
        for (int i = 0; x && i < width; i += kLanes)
          store(target + i, multiply_add(load_some(x + i, width - i, 0), load_some(weights + i, width - i, 0), load(target + i)));
      }
      for (int i = 0; i < width; i += kLanes) store(target + i, silu(load(target + i)));
    }
    for (int kept = 0; after_ && keeps_inputs && kept < taps - 1; kept++) {
      const float* x = input(segment_.rows + kept + 1 - taps, channel);
      float* place = after_ + kept * qkv_width_ + channel;
      x ? memcpy(place, x, width * sizeof(float)) : memset(place, 0, width * sizeof(float));
    }
  }

  void set_length(float* x, float length) const {
    Vec squares = {};
    for (int i = 0; i < key_room_; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
    const float scale = length / __builtin_sqrtf(sum_of(squares) + kL2Eps);
    for (int i = 0; i < key_room_; i += kLanes) store(x + i, load(x + i) * scale);
  }

  void prepare(int row) const {
    set_length(query_of(row), 1 / __builtin_sqrtf(op_.key_size));
    set_length(key_of(row), 1);
    const float b = in(op_.gates, row)[head_], a = in(op_.gates, row)[op_.value_heads + head_] + op_.decay_bias[head_];
    const float log_decay = -op_.decay_rate[head_] * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a)));
    beta_of(row) = 1 / (1 + __builtin_expf(-b));
    decay_of(row) = log_decay < kLeastLogDecay ? 0 : __builtin_expf(log_decay);
  }

  void pass_rows(int column) const {
    const int width = smaller(kStrip, op_.value_size - column), keys = op_.key_size, last = segment_.rows - 1;
    const size_t offset = (op_.taps - 1) * qkv_width_ + ((size_t)head_ * op_.value_size + column) * keys;
    const float* from = before_ ? before_ + offset : nullptr;
    float* to = after_ ? after_ + offset : nullptr;
    if (!from || width < kStrip) {
      memset(strip_, 0, keys * kStrip * sizeof(float));
      for (int key = 0; from && key < keys; key++) memcpy(strip_ + key * kStrip, from + key * width, width * sizeof(float));
      from = strip_;
    }
    Vec recalled[kStripVecs] = {};
    const float* first_key = key_of(0);
    for (int key = 0; key < keys; key++) UNROLL for (int v = 0; v < kStripVecs; v++)
      recalled[v] = multiply_add(splat(first_key[key]), load(from + key * kStrip + v * kLanes), recalled[v]);
    for (int row = 0; row < last; row++, from = strip_) update<false>(row, column, from, strip_, recalled);
    if (to && width == kStrip && (uintptr_t)to % sizeof(Vec) == 0) return update<true>(last, column, from, to, recalled);
    update<false>(last, column, from, strip_, recalled);
    for (int key = 0; to && key < keys; key++) memcpy(to + key * width, strip_ + key * kStrip, width * sizeof(float));
  }

  // One pass writes a row into the memory, reads its output, and turns what its key recalled into what the next row's does.
  // The last pass, which `Streams` to the state, asks for the next strip instead.
  template <bool Streams>
  ALWAYS_INLINE void update(int row, int column, const float* from, float* to, Vec (&recalled)[kStripVecs]) const {
    const float *query = query_of(row), *key = key_of(row), *next_key = key_of(smaller(row + 1, segment_.rows - 1));
    float* values = value_of(row) + column;
    const Vec decay = splat(decay_of(row));
    const int keys = op_.key_size;
    Vec delta[kStripVecs], output[kStripVecs] = {};
    UNROLL for (int v = 0; v < kStripVecs; v++) {
      delta[v] = multiply_add(-decay, recalled[v], load(values + v * kLanes)) * beta_of(row);
      recalled[v] = Vec{};
    }
    for (int i = 0; i < keys; i++, from += kStrip, to += kStrip) {
      if (Streams) UNROLL for (int line = 0; line < kStrip; line += kSide) prefetch_line(from + keys * kStrip + line);
      const Vec of_key = splat(key[i]), of_query = splat(query[i]), of_next_key = splat(next_key[i]);
      UNROLL for (int v = 0; v < kStripVecs; v++) {
        const Vec memory = multiply_add(of_key, delta[v], load(from + v * kLanes) * decay);
        Streams ? stream(to + v * kLanes, memory) : store(to + v * kLanes, memory);
        output[v] = multiply_add(of_query, memory, output[v]);
        if (!Streams) recalled[v] = multiply_add(of_next_key, memory, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kStripVecs; v++) store(values + v * kLanes, output[v]);
  }

  void norm_and_gate(int row) const {
    const int width = op_.value_size;
    const NormedRow normed(value_of(row), width, op_.norm);
    const float* z = in(op_.source, row) + qkv_width_ + head_ * width;
    float* target = op_.target.data + (segment_.first_row + row) * op_.target.stride + head_ * width;
    for (int i = 0; i < width; i += kLanes) store_some(target + i, width - i, normed.at(i) * silu(load_some(z + i, width - i, 0)));
  }

  const DeltaNet& op_;
  const Segment& segment_;
  const int head_, group_, keyed_, qkv_width_, key_room_;
  const size_t stride_;
  const float* const before_;
  float *const after_, *const strip_, *const rows_;
};

inline void run_delta_head(const DeltaNet& op, const Segment& segment, int head, float* scratch) {
  DeltaHead(op, segment, head, scratch).run();
}

}  // namespace
}  // namespace manymodal
