#include "program.h"

#include <algorithm>
#include <stdexcept>

#include "team.h"

namespace manymodal {

static int ceil_div(int n, int d) { return (n + d - 1) / d; }

static void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Everything that can fail happens here, before the threads start.
void Program::prepare(int rows, const std::vector<SegmentSpec>& specs, const Rotation& rotation, int threads) {
  rows_ = rows;
  rotation_ = rotation;
  segments_.clear();
  segment_of_row_.clear();
  int most_pages = 0, highest_block = 0;
  for (const auto& [past, count, blocks] : specs) {
    const int pages = ceil_div(past + count, kSide);
    require(past >= 0 && count > 0 && (size_t)pages <= blocks.size(), "a block table is too short for its tokens");
    for (int block : blocks) {
      require(block >= 0, "a block lies outside the cache");
      highest_block = std::max(highest_block, block);
    }
    most_pages = std::max(most_pages, pages);
    segments_.push_back({(int)segment_of_row_.size(), count, past, blocks.data()});
    segment_of_row_.insert(segment_of_row_.end(), count, (int)segments_.size() - 1);
  }
  thread_scratch_.resize(threads);
  for (const auto& op : ops_) {
    if (const Linear* linear = std::get_if<Linear>(&op)) {
      packed_.reserve((size_t)rows * ceil_div(linear->inputs, kSide) * kSide);
      continue;
    }
    const Attention& attention = std::get<Attention>(op);
    require(segment_of_row_.size() == (size_t)rows, "the segments do not add up to the rows");
    require(highest_block < attention.blocks, "a block lies outside the cache");
    require(2 * rotation.pairs <= attention.head_dim, "the rotation is wider than a head");
    const size_t chunks = ceil_div(attention.head_dim, kSide) + 2 * most_pages + 1;  // queries, scores, weights
    for (Scratch& scratch : thread_scratch_) scratch.reserve(chunks * tasks_.tile_rows * kSide);
  }
}

void Program::execute(const Linear& op, Worker& worker) {
  worker.share(ceil_div(rows_, tasks_.tile_rows), [&](int tile) { tasks_.pack_tile(op, rows_, tile, packed_.data()); });
  worker.share(op.panels, [&](int panel) { tasks_.multiply_panel(op, rows_, panel, packed_.data()); });
}

void Program::execute(const Attention& op, Worker& worker) {
  worker.share(rows_, [&](int row) {
    const Segment& segment = segments_[segment_of_row_[row]];
    tasks_.store_token(op, segment, rotation_, row - segment.first_row);
  });
  const auto tiles_of = [&](const Segment& segment) {
    return ceil_div(segment.rows * (op.heads / op.kv_heads), tasks_.tile_rows);
  };
  int tiles_per_head = 0;
  for (const Segment& segment : segments_) tiles_per_head += tiles_of(segment);
  // Ordered by head, so that a thread keeps one head's pages in its own cache.
  worker.share(op.kv_heads * tiles_per_head, [&](int task) {
    const Segment* segment = segments_.data();
    int tile = task % tiles_per_head;
    while (tile >= tiles_of(*segment)) tile -= tiles_of(*segment++);
    tasks_.attend_tile(op, *segment, task / tiles_per_head, tile, thread_scratch_[worker.index].data());
  });
}

void Program::run(int rows, const std::vector<SegmentSpec>& specs, const Rotation& rotation, int threads) {
  prepare(rows, specs, rotation, threads);
  run_team(threads, 2 * ops_.size(), [&](Worker& worker) {
    for (const auto& op : ops_) std::visit([&](const auto& typed) { execute(typed, worker); }, op);
  });
}

std::vector<int> sample(const InstructionSet& isa, Rows logits, int vocabulary, const std::vector<Draw>& draws,
                        int threads) {
  threads = std::clamp((int)draws.size(), 1, threads);
  const size_t room = (size_t)ceil_div(vocabulary, 64) * 64;
  thread_local Scratch scratch;
  scratch.reserve(threads * room);
  float* weights = scratch.data();
  std::vector<int> tokens(draws.size());
  run_team(threads, 1, [&](Worker& worker) {
    worker.share(draws.size(), [&](int row) {
      const float* scores = logits.data + row * logits.stride;
      tokens[row] = isa.sample_row(scores, vocabulary, draws[row], weights + worker.index * room);
    });
  });
  return tokens;
}

}  // namespace manymodal
