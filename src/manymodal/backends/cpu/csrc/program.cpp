#include "program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>
#if defined(__linux__)
#include <unistd.h>
#endif

#include "team.h"

namespace manymodal {

static int ceil_div(int n, int d) { return (n + d - 1) / d; }
static size_t padded(int width) { return (size_t)ceil_div(width, kSide) * kSide; }

static void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

static size_t l2_cache_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const long size = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (size > 0) return size;
#endif
  return 1 << 20;
}

// A band of rows stays in the cache while all the panels pass it, and every band reads the weights again.
static int tiles_in_a_band(const Tasks& tasks, int inputs) {
  constexpr size_t kFewest = kTilesTogether, kMost = 32;
  const size_t tile_bytes = tasks.tile_rows * padded(inputs) * sizeof(float);
  return tasks.outruns_l3 ? std::clamp(l2_cache_bytes() / 2 / tile_bytes, kFewest, kMost) : kMost;
}

// Everything that can fail happens before the threads start.
void Program::run(int rows, Step step, int threads) {
  rows_ = rows;
  step_ = std::move(step);
  read_segments();
  group_by_adapter(step_.adapters, rows, adapter_groups_);
  adapter_of_row_.assign(adapter_groups_.empty() ? 0 : rows, nullptr);
  threads_ = threads;
  thread_scratch_.resize(std::max((size_t)threads, thread_scratch_.size()));
  size_t phases = 0;
  for (const Op& op : ops_) phases += std::visit([&](const auto& typed) { return prepare(typed); }, op);
  run_team(threads, phases, [&](Worker& worker) {
    for (const Op& op : ops_) std::visit([&](const auto& typed) { execute(typed, worker); }, op);
  });
}

void Program::read_ahead_after(const Linear& op) {
  constexpr int kMostWeights = 2 << 20;  // for each helper: more gained nothing
  if (!StandingTeam::current) return;
  successors_[std::exchange(last_weight_, op.weight)] = op;
  const auto known = successors_.find(op.weight);
  if (known == successors_.end()) return;
  const Linear& next = known->second;
  const auto fetch = [next, prefetch_panel = tasks_.prefetch_panel](int panel) { prefetch_panel(next, panel); };
  StandingTeam::current->after_next_job({next.panels, kMostWeights / kPanel / next.inputs, fetch});
}

void Program::read_segments() {
  segments_.clear();
  segment_of_row_.clear();
  for (int sequence = 0; sequence < step_.sequences; sequence++) {
    const int count = step_.query_starts[sequence + 1] - step_.query_starts[sequence];
    require(count > 0 && count <= step_.lengths[sequence], "a sequence has no rows, or more rows than tokens");
    const int* states = step_.states + 2 * sequence;
    segments_.push_back({(int)segment_of_row_.size(), count, step_.lengths[sequence] - count, states, nullptr, nullptr});
    segment_of_row_.insert(segment_of_row_.end(), count, sequence);
  }
}

Segment Program::segment_for(const Attention& op, int sequence) const {
  Segment segment = segments_[sequence];
  segment.blocks = step_.tables[op.table].blocks + (size_t)sequence * step_.tables[op.table].stride;
  if (op.bidirectional_media && step_.seen_ahead) segment.seen_ahead = step_.seen_ahead + segment.first_row;
  return segment;
}

void Program::reserve_for_each_thread(size_t floats) {
  for (Scratch& scratch : thread_scratch_) scratch.reserve(floats);
}

// Runs `count` products of one shape side by side. part(i) describes each. beside(task) runs while the rows are packed.
template <class Part, class Beside>
void Program::multiply(Worker& worker, int rows, int count, int panels, int band_tiles, Part part, int tasks_beside, Beside beside) {
  const int tiles = ceil_div(rows, tasks_.tile_rows);
  const auto packed = [&](const Product& p) { return packed_.data() + p.first_packed_row * padded(p.op.inputs); };
  worker.share(count * tiles + tasks_beside, [&](int task) {
    if (task >= count * tiles) return beside(task - count * tiles);
    const Product p = part(task / tiles);
    // One expert can be sent more rows than the batch has, as by rows of NaNs.
    for (int tile = task % tiles; tile * tasks_.tile_rows < p.rows; tile += tiles)
      tasks_.pack_tile(p.op, p.rows, tile, packed(p));
  });
  const int bands = count == 1 ? ceil_div(tiles, band_tiles) : 1;  // each expert has few rows as it is
  worker.share(count * bands * panels, [&](int task) {
    const Product p = part(task / panels / bands);
    const Range band = even_part(ceil_div(p.rows, tasks_.tile_rows), bands, task / panels % bands);
    tasks_.multiply_panel(p.op, p.rows, task % panels, band, packed(p));
  });
}

int Program::rows_for(const Linear& op) const { return std::clamp(rows_ - op.first_row, 0, op.most_rows); }

bool Program::is_adapted(const Linear& op) const {
  return !adapter_groups_.empty() && op.adapters && !op.adapters->empty() && rows_for(op);
}

// One of `parts` runs of the ranks, for those of the group's rows that `op` takes.
void Program::project_down(const Linear& op, const AdapterGroup& group, int parts, int part, float* scratch) {
  const Adapter* adapter = op.adapters->find(group.id);
  int rows[kAdapterRows], count = 0;
  for (int i = 0; i < group.count; i++)
    if (const int row = group.rows[i] - op.first_row; 0 <= row && row < op.most_rows) rows[count++] = row;
  for (int i = 0; i < count && part == 0; i++) op.adapted.adapters[rows[i]] = adapter;
  if (!adapter || !count) return;
  const Range ranks = even_part(adapter->rank / kRanksTogether, parts, part);
  if (ranks.begin < ranks.end)
    tasks_.project_down(op, *adapter, rows, count, {ranks.begin * kRanksTogether, ranks.end * kRanksTogether}, scratch);
}

int Program::prepare(const Linear& op) {
  packed_.reserve(op.groups * rows_for(op) * padded(op.inputs));
  if (is_adapted(op)) {
    low_rows_.reserve(rows_for(op) * padded(op.adapters->highest_rank()));
    reserve_for_each_thread(kAdapterRows * (op.inputs + kPanel));
  }
  return 2;
}

void Program::execute(const Linear& op, Worker& worker) {
  const int rows = rows_for(op);
  const int groups = is_adapted(op) ? adapter_groups_.size() : 0, parts = groups ? ceil_div(threads_, groups) : 0;
  Linear whole = op;
  if (groups) whole.adapted = {adapter_of_row_.data() + op.first_row, {low_rows_.data(), padded(op.adapters->highest_rank())}};
  const auto part = [&](int group) {
    Linear part = whole;
    part.source.data += group * op.inputs;
    part.target.data += group * op.outputs;
    part.weight = (const char*)op.weight + group * op.group_bytes;
    return Product{part, rows, group * rows};
  };
  multiply(worker, rows, op.groups, op.panels, tiles_in_a_band(tasks_, op.inputs), part, groups * parts, [&](int task) {
    project_down(whole, adapter_groups_[task / parts], parts, task % parts, thread_scratch_[worker.index].data());
  });
}

int Program::prepare(const AddNormed&) { return 1; }

void Program::execute(const AddNormed& op, Worker& worker) {
  worker.share(rows_, [&](int row) { tasks_.add_normed_row(op, row); });
}

int Program::prepare(const SigmoidGate&) { return 1; }

void Program::execute(const SigmoidGate& op, Worker& worker) {
  worker.share(rows_, [&](int row) { tasks_.gate_row(op, row); });
}

int Program::prepare(const AddMedia&) { return 1; }

void Program::execute(const AddMedia& op, Worker& worker) {
  worker.share(step_.media ? rows_ : 0, [&](int row) {
    if (!step_.media[row]) return;
    const float* part = step_.media[row] + op.part * op.width;
    float* target = op.target.data + row * op.target.stride;
    for (int column = 0; column < op.width; column++) target[column] += part[column];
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

// One buffer serves as source and target, since a product packs the one before it writes the other.
static size_t expert_stride(const MatrixStack& stack) {
  return padded(std::max(stack.experts[0].inputs, stack.experts[0].outputs));
}

void Program::reserve_for_experts(int experts, int count, size_t stride) {
  assignments_.reserve(experts, count);
  packed_.reserve(count * stride);
  expert_rows_.reserve(count * stride);
}

void Program::multiply_experts(Worker& worker, const MatrixStack& stack, int busy, const Rows* source, Norm norm,
                               size_t stride) {
  const Linear& shape = stack.experts[0];
  const auto part = [&](int index) {
    const Assignments::Busy& assigned = assignments_.busy[index];
    Linear part = stack.experts[assigned.expert];
    part.target = {expert_rows_.data() + assigned.first * stride, stride};
    part.source = source ? *source : part.target;
    part.source_rows = source ? &assignments_.row_at[assigned.first] : nullptr;
    part.norm = norm;
    return Product{part, assigned.count, assigned.first};
  };
  multiply(worker, rows_, busy, shape.panels, tiles_in_a_band(tasks_, shape.inputs), part, 0, [](int) {});
}

int Program::prepare(const Experts& op) {
  reserve_for_experts(op.up->experts.size(), rows_ * op.routing.per_row(), expert_stride(*op.up));
  reserve_for_each_thread(2 * op.routing.experts + op.routing.groups);
  return 7;
}

void Program::execute(const Experts& op, Worker& worker) {
  Assignments& assigned = assignments_;
  worker.share(rows_, [&](int row) {
    assigned.route(op.routing, op.logits.data + row * op.logits.stride, row, thread_scratch_[worker.index].data());
  });
  worker.share(1, [&](int) {
    assigned.gather(op.up->experts.size(), rows_, op.routing.per_row());
    op.busy_count = assigned.busy.size();
  });
  const size_t stride = expert_stride(*op.up);
  multiply_experts(worker, *op.up, op.busy_count, &op.source, op.norm, stride);
  multiply_experts(worker, *op.down, op.busy_count, nullptr, {}, stride);
  const int width = op.down->experts[0].outputs;
  worker.share(rows_, [&](int row) {
    float* target = op.target.data + row * op.target.stride;
    for (int i = row * op.routing.per_row(); i < (row + 1) * op.routing.per_row(); i++) {
      const float *output = expert_rows_.data() + assigned.place[i] * stride, weight = assigned.weight[i];
      for (int column = 0; column < width; column++) target[column] += weight * output[column];
    }
  });
}

int Program::prepare(const RoutedLinear& op) {
  require(ops_.size() == 1, "a routed product must run by itself");  // its rows are gathered before the threads start
  const int experts = op.stack->experts.size(), count = rows_ * op.per_row;
  reserve_for_experts(experts, count, expert_stride(*op.stack));
  for (int i = 0; i < count; i++) {
    require(0 <= op.expert_ids[i] && op.expert_ids[i] < experts, "an expert lies outside the stack");
    assignments_.expert[i] = op.expert_ids[i];
  }
  assignments_.gather(experts, rows_, op.per_row);
  return 3;
}

void Program::execute(const RoutedLinear& op, Worker& worker) {
  const size_t stride = expert_stride(*op.stack);
  multiply_experts(worker, *op.stack, assignments_.busy.size(), &op.source, {}, stride);
  worker.share(rows_ * op.per_row, [&](int i) {
    const float* output = expert_rows_.data() + assignments_.place[i] * stride;
    std::copy_n(output, op.stack->experts[0].outputs, op.target.data + i * op.target.stride);
  });
}

bool convert(const Conversion& tasks, const void* weights, const Linear& op, int threads) {
  constexpr int kBands = 16;  // not one for each thread, or the result would depend on their number
  const int rows = op.outputs * (is_gated(op.activation) ? 2 : 1);
  const size_t stride = padded(op.inputs);
  std::vector<float> sums(kBands * stride);
  std::atomic<bool> is_exact_enough{true};
  run_team(threads, 3, [&](Worker& worker) {
    worker.share(kBands, [&](int band) {
      tasks.sum_magnitudes(weights, op.inputs, even_part(rows, kBands, band), &sums[band * stride]);
    });
    worker.share(1, [&](int) {
      for (size_t band = stride; band < sums.size(); band += stride)
        for (size_t i = 0; i < stride; i++) sums[i] += sums[band + i];
      for (size_t i = 0; i < stride; i++) sums[i] /= rows;
      tasks.scale_inputs(op, sums.data());
    });
    worker.share(op.panels, [&](int panel) {
      if (!tasks.convert_panel(op, weights, panel)) is_exact_enough = false;
    });
  });
  return is_exact_enough;
}

std::vector<int> sample(const InstructionSet& isa, Rows logits, int vocabulary, const std::vector<Draw>& draws,
                        int threads) {
  threads = std::clamp((int)draws.size(), 1, threads);
  const size_t room = (size_t)ceil_div(vocabulary, 64) * 64 * 2;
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
