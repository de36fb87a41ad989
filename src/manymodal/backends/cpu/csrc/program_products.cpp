// A program's matrix products: linear layers with their adapters, and experts.
#include <algorithm>
#include <utility>
#if defined(__linux__)
#include <unistd.h>
#endif

#include "program_support.h"

namespace manymodal {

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

}  // namespace manymodal
