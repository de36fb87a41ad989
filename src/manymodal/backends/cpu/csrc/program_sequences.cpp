// A program's operations over sequences, which keep a cache or a state: attention and the delta net.
#include <algorithm>

#include "program_support.h"

namespace manymodal {

Segment Program::segment_for(const Attention& op, int sequence) const {
  Segment segment = segments_[sequence];
  segment.blocks = step_.tables[op.table].blocks + (size_t)sequence * step_.tables[op.table].stride;
  if (op.bidirectional_media && step_.seen_ahead) segment.seen_ahead = step_.seen_ahead + segment.first_row;
  return segment;
}

int Program::prepare(const Attention& op) {
  require(segment_of_row_.size() == (size_t)rows_, "the segments do not add up to the rows");
  require((size_t)op.table < step_.tables.size(), "the step lacks a block table");
  require(2 * op.rotation.pairs <= op.head_dim, "the rotation is wider than a head");
  int most_pages = 0;
  for (int sequence = 0; sequence < step_.sequences; sequence++) {
    const Segment segment = segment_for(op, sequence);
    const int first = first_visible(op.window, segment.past) / kSide, end = ceil_div(segment.past + segment.rows, kSide);
    require(end <= step_.tables[op.table].stride, "a block table is too short for its tokens");
    for (int page = first; page < end; page++)
      require(0 <= segment.blocks[page] && segment.blocks[page] < op.blocks, "a block lies outside the cache");
    most_pages = std::max(most_pages, end - first);
  }
  const size_t chunks = ceil_div(op.head_dim, kSide) + 2 * most_pages + 1;  // queries, scores, weights
  reserve_for_each_thread((chunks * tasks_.tile_rows + 2 * most_pages + 1) * kSide);  // and scales
  return 2;
}

void Program::execute(const Attention& op, Worker& worker) {
  worker.share(rows_, [&](int row) {
    const Segment segment = segment_for(op, segment_of_row_[row]);
    tasks_.store_token(op, segment, row - segment.first_row);
  });
  const int group = op.heads / op.kv_heads;
  const auto tiles_of = [&](const Segment& segment) {
    const int rows = segment.rows * group, fewest = ceil_div(rows, tasks_.tile_rows);
    // One sequence with one cached head would leave threads idle, so its tiles are made lower.
    const bool is_alone = segments_.size() * op.kv_heads == 1;
    return is_alone ? std::clamp(rows / 4, fewest, ceil_div(fewest, threads_) * threads_) : fewest;
  };
  int tiles_per_head = 0;
  for (const Segment& segment : segments_) tiles_per_head += tiles_of(segment);
  int sequence = 0, first_tile = 0;  // a thread's tasks are mostly in order, so each search goes on from the last
  // Ordered by head, so that a thread keeps one head's pages in its own cache.
  worker.share(op.kv_heads * tiles_per_head, [&](int task) {
    const int tile = task % tiles_per_head;
    if (tile < first_tile) sequence = first_tile = 0;
    while (tile >= first_tile + tiles_of(segments_[sequence])) first_tile += tiles_of(segments_[sequence++]);
    const Segment segment = segment_for(op, sequence);
    const Range rows = even_part(segment.rows * group, tiles_of(segment), tile - first_tile);
    tasks_.attend_tile(op, segment, task / tiles_per_head, rows, thread_scratch_[worker.index].data());
  });
}

int Program::prepare(const DeltaNet& op) {
  require(segment_of_row_.size() == (size_t)rows_, "the segments do not add up to the rows");
  int most_rows = 0;
  for (const Segment& segment : segments_) {
    for (const int state : {segment.states[0], segment.states[1]})
      require(kNoState <= state && state < op.state_count, "a state lies outside the cache");
    require(segment.states[0] == kNoState || segment.states[0] != segment.states[1], "a state is both read and written");
    most_rows = std::max(most_rows, segment.rows);
  }
  reserve_for_each_thread(op.key_size * kDeltaStrip + most_rows * delta_row_room(op));
  return 1;
}

void Program::execute(const DeltaNet& op, Worker& worker) {
  const int sequences = segments_.size();
  // Ordered by head, so that each thread gets its share of a long sequence.
  worker.share(op.value_heads * sequences, [&](int task) {
    tasks_.run_delta_head(op, segments_[task % sequences], task / sequences, thread_scratch_[worker.index].data());
  });
}

}  // namespace manymodal
