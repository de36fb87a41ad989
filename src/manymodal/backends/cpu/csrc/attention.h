// Attention that reads the paged cache in place, for prefill and decode alike.
// With an integer cache, queries and weights are rounded to int16, and both products are of integers.
#pragma once
#include "cache_pages.h"
#include "transpose.h"

namespace manymodal {
namespace {

constexpr int kLeadPages = 6;
// An integer run's weights share a scale, and add up to so little that no sum with int16 values overflows.
constexpr int kRunPages = kScaledSteps / kSide;
constexpr float kRunTotal = 32700;

// Each score becomes cap * tanh(score * scale / cap).
inline void cap_scores(float* scores, int count, float scale, float cap) {
  for (int i = 0; i < count; i += kLanes)
    store(scores + i, multiply_add(sigmoid(load(scores + i) * (2 * scale / cap)), splat(2 * cap), splat(-cap)));
}

// A tile's rows are consecutive (token, query head) pairs that share a kv head.
template <class Stored>
class AttentionTile {
 public:
  AttentionTile(const Attention& op, const Segment& segment, int kv_head, Range rows, float* scratch)
      : op_(op), segment_(segment), kv_head_(kv_head), group_(op.heads / op.kv_heads), first_(rows.begin),
        height_(rows.end - rows.begin), stride_(height_ * kSide), chunks_(ceil_div(op.head_dim, kSide)),
        skipped_(first_visible(op.window, segment.past + first_ / group_) / kSide),
        pages_(ceil_div(visible(height_ - 1).end, kSide)), keys_(op.keys, op, segment.blocks + skipped_, kv_head),
        values_(op.values ? op.values : op.keys, op, segment.blocks + skipped_, kv_head), queries_((Left<Stored>*)scratch),
        scores_(scratch + chunks_ * stride_), value_scales_(scores_ + (pages_ + 1) * stride_),
        run_scales_(value_scales_ + (pages_ + 1) * kSide),
        // Weights as wide as the scores take their place, which keeps both in the nearest cache.
        weights_((Left<Stored>*)(sizeof(Left<Stored>) == sizeof(float) ? scores_ : run_scales_ + pages_ * kSide)) {}

  void attend() {
    for (int page = 0; first_ == 0 && page < smaller(kLeadPages, pages_); page++)
      for (int chunk = 0; chunk < smaller(chunks_, 4); chunk++) prefetch(keys_[page] + chunk * kSquare, 0, kSquareLines<Stored>);
    for (int row = 0; row < height_; row++) pack_query(row);
    score();
    if (op_.soft_cap) cap_scores(scores_, pages_ * stride_, op_.scale, op_.soft_cap);
    for (int row = 0; row < height_; row++) mask(row);
    weigh();
    for (int chunk = 0; chunk < chunks_; chunk += 2) mix(chunk);
  }

 private:
  // Pages and positions count from the first page that the tile can see. No row's view ends before an earlier row's.
  Range visible(int row) const {
    const Window window = op_.window;
    const int token = (first_ + row) / group_, position = segment_.past + token, begin = first_visible(window, position);
    int ahead = segment_.rows - 1 - token;
    if (op_.causal) ahead = segment_.seen_ahead ? smaller(ahead, segment_.seen_ahead[token]) : 0;
    else if (window.size) ahead = smaller(ahead, window.size - 1);
    if (window.chunked) ahead = smaller(ahead, window.size - 1 - (position - begin));
    return {begin - skipped_ * kSide, position + 1 + ahead - skipped_ * kSide};
  }
  int head_of(int row) const { return kv_head_ * group_ + (first_ + row) % group_; }
  float* head_in(const Rows& rows, int row) const {
    return rows.data + (segment_.first_row + (first_ + row) / group_) * rows.stride + head_of(row) * op_.head_dim;
  }
  // Runs are placed by position in the sequence, so that they are the same in any tile.
  int end_of_run(int page) const { return smaller(pages_, page + kRunPages - (skipped_ + page) % kRunPages); }

  // A sequence's first tile finds its pages in main memory, scattered, so it asks for them ahead.
  // Past the last page come the values that it needs next, which lie `chunks_on` further.
  const Stored* page_ahead(const Pages<Stored>& cache, int page, int chunks_on) const {
    const int ahead = page + smaller(kLeadPages, pages_);
    return ahead < pages_ ? cache[ahead] : values_[ahead - pages_] + chunks_on * kSquare;
  }

  void pack_query(int row) {
    const Head query{head_in(op_.queries, row), op_.head_dim};
    if (kIsInteger<Stored>) query_scales_[row] = query.length(query.peak()) / kQueryLength;
    for (int i = 0; i < chunks_ * kSide; i += kLanes) {
      Left<Stored>* place = queries_ + i / kSide * stride_ + row * kSide + i % kSide;
      if constexpr (kIsInteger<Stored>) store_rounded(place, query.at(i) * (1 / query_scales_[row]));
      else store(place, query.at(i));
    }
  }

  __attribute__((noinline)) void score() {
    const bool is_cold = first_ == 0;
    for (int page = 0; page < pages_; page += 2) {
      const int second = smaller(page + 1, pages_ - 1);
      const Stored *left = keys_[page], *right = keys_[second], *ahead[2] = {};
      if (is_cold) ahead[0] = page_ahead(keys_, page, 0), ahead[1] = page_ahead(keys_, second, 0);
      const auto square = [=, &ahead](int chunk, int half) {
        if (is_cold) prefetch(ahead[half] + chunk * kSquare, 0, kSquareLines<Stored>);
        return (half ? right : left) + chunk * kSquare;
      };
      float* scores = scores_ + page * stride_;
      if constexpr (kIsInteger<Stored>) {
        alignas(64) float key_scales[kPanel];
        for (int half = 0; half < 2; half++)
          read_scales(keys_, values_, half ? second : page, key_scales + half * kSide, value_scales_ + (page + half) * kSide);
        const auto keep = [&key_scales, scores, row_scales = query_scales_](int place, int row, int column, Ints exact) {
          store(scores + place, __builtin_convertvector(exact, Vec) * load(key_scales + column) * row_scales[row]);
        };
        multiply_tile<Stored>(height_, queries_, {op_.head_dim}, square, keep);
      } else {
        multiply_tile<Stored>(height_, queries_, {op_.head_dim}, square, Into{scores});
      }
    }
  }

  // Hides the scores that a row cannot see.
  void mask(int row) const {
    const Range seen = visible(row);
    const int stride = stride_, end = pages_ * kSide;
    float* scores = scores_ + row * kSide;
    for (int i = 0; i < seen.begin; i++) scores[i / kSide * stride + i % kSide] = -kInfinity;
    for (int i = seen.end; i < end; i++) scores[i / kSide * stride + i % kSide] = -kInfinity;
  }

  ALWAYS_INLINE void find_tops(float* tops) const {
    const int stride = stride_, pages = pages_, height = height_;
    Vec highest[kTileRows];
    for (int row = 0; row < height; row++) highest[row] = splat(-kInfinity);
    for (int start = 0; start < pages; start += kRunPages)
      for (int row = 0; row < height; row++) {
        Vec top = highest[row];
        for (int page = start; page < smaller(start + kRunPages, pages); page++)
          UNROLL for (int i = 0; i < kSide; i += kLanes) top = larger(top, load(scores_ + page * stride + row * kSide + i));
        highest[row] = top;
      }
    for (int row = 0; row < height; row++) tops[row] = max_of(highest[row]);
  }

  // Turns scores into unnormalised weights. A row's total has the sink's too, if there is one.
  // Each run's rows are taken in turn, since one row of a long context is spread over more than the nearest cache.
  __attribute__((noinline)) void weigh() {
    const float scale = op_.soft_cap ? 1 : op_.scale;
    float tops[kTileRows];
    find_tops(tops);
    Vec totals[kTileRows] = {};
    for (int start = 0; start < pages_; start = end_of_run(start)) {
      const Range run{start, end_of_run(start)};
      for (int row = 0; row < height_; row++) totals[row] = weigh_run(row, run, tops[row], scale, totals[row]);
      if constexpr (kIsInteger<Stored>)
        for (int row = 0; row < height_; row++) round_run(row, run);
    }
    for (int row = 0; row < height_; row++)
      totals_[row] = sum_of(totals[row]) + (op_.sinks ? __builtin_expf(op_.sinks[head_of(row)] - tops[row] * scale) : 0);
  }

  // Returns `total` with the run's weights added. For an integer cache they stay floats, times their values' scales.
  ALWAYS_INLINE Vec weigh_run(int row, Range run, float top, float scale, Vec total) const {
    float* scores = scores_ + row * kSide;
    Left<Stored>* weights = weights_ + row * kSide;
    const float* value_scales = value_scales_;
    const int stride = stride_;
    Vec run_total = {};
    for (int page = run.begin; page < run.end; page++) {
      Vec of_page = {};
      UNROLL for (int i = 0; i < kSide; i += kLanes) {
        Vec weight = scaled_exp<Stored>(load(scores + page * stride + i) - top, scale);
        of_page = i ? of_page + weight : weight;
        if constexpr (kIsInteger<Stored>) {
          store(scores + page * stride + i, weight *= load(value_scales + page * kSide + i));
          run_total += weight;
        } else {
          store(weights + page * stride + i, weight);
        }
      }
      total += of_page;
    }
    if (kIsInteger<Stored>) run_scales_[run.begin * kSide + row] = sum_of(run_total) * (1 / kRunTotal) + 1e-37f;
    return total;
  }

  ALWAYS_INLINE void round_run(int row, Range run) const {
    const float *scores = scores_ + row * kSide, inverse = 1 / run_scales_[run.begin * kSide + row];
    int16_t* weights = weights_ + row * kSide;
    for (int i = run.begin * stride_, end = run.end * stride_, stride = stride_; i < end; i += stride)
      store_rounded_side(weights + i, scores + i, inverse);
  }

  // `square(page, half)` gives values as `Type`.
  template <class Type, class Locate>
  ALWAYS_INLINE void add_values(Locate square, int width, float* mixed) const {
    if constexpr (kIsInteger<Stored>) {
      for (int i = 0; i < 2 * stride_; i += kLanes) store(mixed + i, Vec{});
      for (int start = 0, end; start < pages_; start = end) {
        end = end_of_run(start);
        const auto add = [mixed, units = run_scales_ + start * kSide](int place, int row, int, Ints exact) {
          store(mixed + place, multiply_add(__builtin_convertvector(exact, Vec), splat(units[row]), load(mixed + place)));
        };
        const auto in_run = [=](int page, int half) { return square(start + page, half); };
        multiply_tile<Type>(height_, weights_ + start * stride_, {(end - start) * kSide, width}, in_run, add);
      }
    } else {
      multiply_tile<Type>(height_, weights_, {pages_ * kSide, width}, square, Into{mixed});
    }
  }

  // Two chunks of the result's channels.
  void mix(int chunk) {
    using Turned = std::conditional_t<kIsInteger<Stored>, int16_t, Stored>;
    const auto value_square = [this, chunk, values = values_, is_cold = first_ == 0, has_second = chunk + 1 < chunks_](int page, int half) {
      const int offset = (chunk + half * has_second) * kSquare;
      if (is_cold) prefetch(page_ahead(values, page, chunk + 2 < chunks_ ? 2 : 0) + offset, 0, kSquareLines<Stored>);
      return (const Stored*)values[page] + offset;
    };
    alignas(64) float mixed[kTileRows * kPanel];
    alignas(64) Turned transposed[2][kSquare];
    const auto transposed_key_square = [&](int page, int half) {
      transpose(value_square(page, half), transposed[half]);
      return (const Turned*)transposed[half];
    };
    const int width = smaller(kPanel, op_.head_dim - chunk * kSide);
    op_.values ? add_values<Stored>(value_square, width, mixed) : add_values<Turned>(transposed_key_square, width, mixed);
    for (int row = 0; row < height_; row++) {
      float* target = head_in(op_.target, row) + chunk * kSide;
      for (int i = 0; i < width; i += kLanes)
        store_some(target + i, width - i, load(mixed + i / kSide * stride_ + row * kSide + i % kSide) / totals_[row]);
    }
  }

  const Attention& op_;
  const Segment& segment_;
  const int kv_head_, group_, first_, height_, stride_, chunks_, skipped_, pages_;
  const Pages<Stored> keys_, values_;
  // Queries, scores and weights are [chunk or page][row][16]. Run scales are [the run's first page][16 rows].
  Left<Stored>* const queries_;
  float *const scores_, *const value_scales_, *const run_scales_;
  Left<Stored>* const weights_;
  float query_scales_[kTileRows], totals_[kTileRows];
};

template <class Float>
void attend_tile(const Attention& op, const Segment& segment, int kv_head, Range rows, float* scratch) {
  as_cached<Float>(op, [&](auto type) { AttentionTile<decltype(type)>(op, segment, kv_head, rows, scratch).attend(); });
}

}  // namespace
}  // namespace manymodal
