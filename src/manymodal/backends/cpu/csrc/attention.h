// Attention that reads the paged cache in place, for prefill and decode alike.
#pragma once
#include "norm.h"
#include "gemm.h"
#include "transpose.h"

namespace manymodal {
namespace {

constexpr int kLeadPages = 6;

// One kv head's keys or values, by position in a sequence's block table.
template <class Stored>
struct Pages {
  Stored* base;
  const int* blocks;
  size_t size;

  Pages(void* cache, const Attention& op, const int* blocks, int kv_head)
      : blocks(blocks), size(ceil_div(op.head_dim, kSide) * kSquare) {
    base = (Stored*)cache + (size_t)kv_head * op.blocks * size;
  }
  Stored* operator[](int page) const { return base + blocks[page] * size; }
};

inline void norm_in_place(float* x, int width, const Norm& norm) {
  if (!norm.weight) return;
  const NormedRow normed(x, width, norm);
  for (int i = 0; i < width; i += kLanes) store_some(x + i, width - i, normed.at(i));
}

inline void rotate(float* head, const Rotation& rotation, int row) {
  const int pairs = rotation.pairs;
  const float *cos = rotation.cos + (size_t)row * pairs, *sin = rotation.sin + (size_t)row * pairs;
  for (int i = 0; i < pairs; i++) {
    const float x = head[i], y = head[i + pairs];
    head[i] = x * cos[i] - y * sin[i];
    head[i + pairs] = y * cos[i] + x * sin[i];
  }
}

// A token is a column of the key squares, since scores sum over channels, and a step of the value squares.
template <bool IsKey, class Stored>
ALWAYS_INLINE void write_slot(Stored* page, int slot, const float* channels, int width) {
  for (int start = 0; start < width; start += kSide, page += kSquare) {
    Stored rounded[kSide];
    for (int i = 0; i < kSide; i += kLanes)
      store(rounded + i, channels ? load_some(channels + start + i, width - start - i, 0) : Vec{});
    UNROLL for (int i = 0; i < kSide; i++)
      page[IsKey ? index_in_square<Stored>(i, slot) : index_in_square<Stored>(slot, i)] = rounded[i];
  }
}

// Norms and rotates one token's queries and keys in place, and caches its keys and values.
template <class Stored>
void store_token(const Attention& op, const Segment& segment, int token) {
  const Rotation& rotation = op.rotation;
  const int row = segment.first_row + token, width = op.head_dim;
  for (int head = 0; head < op.heads; head++) {
    float* query = op.queries.data + row * op.queries.stride + head * width;
    norm_in_place(query, width, op.query_norm);
    rotate(query, rotation, row);
    if (rotation.query_scale)
      for (int i = 0; i < width; i++) query[i] *= rotation.query_scale[row];
  }

  const int position = segment.past + token, page = position / kSide, slot = position % kSide;
  // Empty slots get weight 0, but a NaN left by the block's last owner would survive that.
  const bool clear_rest = token == segment.rows - 1 && position - slot >= segment.past;
  for (int head = 0; head < op.kv_heads; head++) {
    float* key = op.new_keys.data + row * op.new_keys.stride + head * width;
    norm_in_place(key + op.key_norm_start, width - op.key_norm_start, op.key_norm);
    rotate(key, rotation, row);
    Stored* keys = Pages<Stored>(op.keys, op, segment.blocks, head)[page];
    Stored* values = op.values ? Pages<Stored>(op.values, op, segment.blocks, head)[page] : nullptr;
    write_slot<true>(keys, slot, key, width);
    if (values) write_slot<false>(values, slot, key + op.kv_heads * width, width);
    for (int empty = slot + 1; clear_rest && empty < kSide; empty++) {
      if (values) write_slot<false>(values, empty, nullptr, width);
      else write_slot<true>(keys, empty, nullptr, width);
    }
  }
}

// Each score becomes cap * tanh(score * scale / cap).
inline void cap_scores(float* scores, int count, float scale, float cap) {
  for (int i = 0; i < count; i += kLanes)
    store(scores + i, multiply_add(sigmoid(load(scores + i) * (2 * scale / cap)), splat(2 * cap), splat(-cap)));
}

// Turns one row of scores, 16 every `stride`, into unnormalised weights, 0 outside `visible`.
// Returns their sum, with that of the sink if there is one.
template <class Stored>
ALWAYS_INLINE float weigh_scores(float* scores, Left<Stored>* weights, int stride, int pages, Range visible, float scale,
                                 const float* sink) {
  for (int i = 0; i < visible.begin; i++) scores[i / kSide * stride + i % kSide] = -kInfinity;
  for (int i = visible.end; i < pages * kSide; i++) scores[i / kSide * stride + i % kSide] = -kInfinity;
  Vec tops[kSideVecs], sums[kSideVecs] = {};
  UNROLL for (Vec& top : tops) top = splat(-kInfinity);
  for (int page = 0; page < pages; page++)
    UNROLL for (int v = 0; v < kSideVecs; v++) tops[v] = larger(tops[v], load(scores + page * stride + v * kLanes));
  UNROLL for (int v = 1; v < kSideVecs; v++) tops[0] = larger(tops[0], tops[v]);
  const float top = max_of(tops[0]);
  for (int page = 0; page < pages; page++) UNROLL for (int v = 0; v < kSideVecs; v++) {
    const Vec weight = scaled_exp<Stored>(load(scores + page * stride + v * kLanes) - top, scale);
    store(weights + page * stride + v * kLanes, weight);
    sums[v] += weight;
  }
  UNROLL for (int v = 1; v < kSideVecs; v++) sums[0] += sums[v];
  return sink ? sum_of(sums[0]) + __builtin_expf(*sink - top * scale) : sum_of(sums[0]);
}

// A tile's rows are consecutive (token, query head) pairs that share `kv_head`.
template <class Stored>
void attend_tile(const Attention& op, const Segment& segment, int kv_head, Range tile, float* scratch) {
  const int group = op.heads / op.kv_heads, chunks = ceil_div(op.head_dim, kSide);
  const int first = tile.begin, height = tile.end - tile.begin;
  // Pages and positions count from the first page that the tile can see.
  const int skipped = first_visible(op.window, segment.past + first / group) / kSide;
  const auto visible = [&](int row) {
    const int position = segment.past + (first + row) / group, end = op.causal ? position + 1 : segment.past + segment.rows;
    return Range{first_visible(op.window, position) - skipped * kSide, end - skipped * kSide};
  };
  const auto head_of = [&](int row) { return kv_head * group + (first + row) % group; };
  const auto head_in = [&](const Rows& rows, int row) {
    return rows.data + (segment.first_row + (first + row) / group) * rows.stride + head_of(row) * op.head_dim;
  };
  const int pages = ceil_div(visible(height - 1).end, kSide), stride = height * kSide;
  const Pages<Stored> keys(op.keys, op, segment.blocks + skipped, kv_head);
  const Pages<Stored> values(op.values ? op.values : op.keys, op, segment.blocks + skipped, kv_head);

  auto* queries = (Left<Stored>*)scratch;
  float* scores = scratch + chunks * stride;
  // Weights as wide as the scores take their place, which keeps both in the nearest cache.
  auto* weights = (Left<Stored>*)(sizeof(Left<Stored>) == sizeof(float) ? scores : scores + (pages + 1) * stride);
  for (int row = 0; row < height; row++) {
    const float* query = head_in(op.queries, row);
    for (int i = 0; i < chunks * kSide; i += kLanes)
      store(queries + i / kSide * stride + row * kSide + i % kSide, load_some(query + i, op.head_dim - i, 0));
  }

  // A sequence's first tile finds its pages in main memory, scattered.
  const auto reading = [=](const Pages<Stored>& cache, int page, int chunk) {
    if (first == 0) prefetch(cache[smaller(page + kLeadPages, pages - 1)] + chunk * kSquare, 0, kSquareLines<Stored>);
    return cache[page] + chunk * kSquare;
  };
  for (int page = 0; page < pages; page += 2) {
    const auto key_square = [=](int chunk, int half) { return reading(keys, smaller(page + half, pages - 1), chunk); };
    multiply_tile<Stored>(height, queries, chunks, key_square, Into{scores + page * stride});
  }

  if (op.soft_cap) cap_scores(scores, pages * stride, op.scale, op.soft_cap);
  float totals[kTileRows];
  for (int row = 0; row < height; row++)
    totals[row] = weigh_scores<Stored>(scores + row * kSide, weights + row * kSide, stride, pages, visible(row),
                                       op.soft_cap ? 1 : op.scale, op.sinks ? op.sinks + head_of(row) : nullptr);

  for (int chunk = 0; chunk < chunks; chunk += 2) {
    const auto value_square = [=](int page, int half) { return reading(values, page, smaller(chunk + half, chunks - 1)); };
    alignas(64) float mixed[kTileRows * kPanel];
    alignas(64) Stored transposed[2][kSquare];
    const auto transposed_key_square = [&](int page, int half) {
      transpose(value_square(page, half), transposed[half]);
      return transposed[half];
    };
    if (op.values) multiply_tile<Stored>(height, weights, pages, value_square, Into{mixed});
    else multiply_tile<Stored>(height, weights, pages, transposed_key_square, Into{mixed});
    const int width = smaller(kPanel, op.head_dim - chunk * kSide);
    for (int row = 0; row < height; row++) {
      float* target = head_in(op.target, row) + chunk * kSide;
      for (int i = 0; i < width; i += kLanes)
        store_some(target + i, width - i, load(mixed + i / kSide * stride + row * kSide + i % kSide) / totals[row]);
    }
  }
}

}  // namespace
}  // namespace manymodal
