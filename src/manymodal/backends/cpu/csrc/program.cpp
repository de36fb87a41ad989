#include "program.h"

#include <algorithm>
#include <utility>

#include "program_support.h"

namespace manymodal {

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

void Program::reserve_for_each_thread(size_t floats) {
  for (Scratch& scratch : thread_scratch_) scratch.reserve(floats);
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
