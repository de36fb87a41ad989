// A list of operations that runs in one call, so that a decode step pays for Python once.
#pragma once
#include <unordered_map>
#include <variant>
#include <vector>

#include "adapters.h"
#include "experts.h"
#include "ops.h"

namespace manymodal {

class Worker;

// Cache-line-aligned working memory that only grows.
class Scratch {
 public:
  void reserve(size_t floats) {
    if (lines_.size() * 16 < floats) lines_.resize(floats / 16 + 1);
  }
  float* data() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

struct BlockTable {
  const int* blocks;  // [sequence][stride]
  int stride;
};

// The parts of Step, in step.py, that the operations read.
struct Step {
  int sequences;
  const int *query_starts, *lengths, *states;
  std::vector<BlockTable> tables;
  // These are by row, and null if no row has any.
  const int *seen_ahead, *adapters;
  const float* const* media;  // the row's embeddings, or null
};

using Op = std::variant<Linear, AddNormed, SigmoidGate, AddMedia, Attention, DeltaNet, Experts, RoutedLinear>;

class Program {
 public:
  explicit Program(const Tasks& tasks) : tasks_(tasks) {}
  void add(const Op& op) { ops_.push_back(op); }
  void clear() { ops_.clear(); }
  void run(int rows, Step step, int threads);
  // Call it before running `op`. A standing team then fetches the matrix that came next last time, while Python runs.
  void read_ahead_after(const Linear& op);

 private:
  struct Product {
    Linear op;
    int rows, first_packed_row;
  };

  void read_segments();
  Segment segment_for(const Attention& op, int sequence) const;
  int rows_for(const Linear& op) const;
  bool is_adapted(const Linear& op) const;
  void project_down(const Linear& op, const AdapterGroup& group, int parts, int part, float* scratch);
  template <class Part, class Beside>
  void multiply(Worker& worker, int rows, int count, int panels, int band_tiles, Part part, int tasks_beside, Beside beside);
  void reserve_for_each_thread(size_t floats);
  void reserve_for_experts(int experts, int count, size_t stride);
  // Each busy expert's product, into `expert_rows_`. With no `source`, that is read too.
  void multiply_experts(Worker& worker, const MatrixStack& stack, int busy, const Rows* source, Norm norm, size_t stride);
  // Each checks its operation against the batch, reserves its memory and returns its number of phases.
  int prepare(const Linear& op);
  int prepare(const AddNormed& op);
  int prepare(const SigmoidGate& op);
  int prepare(const AddMedia& op);
  int prepare(const Attention& op);
  int prepare(const DeltaNet& op);
  int prepare(const Experts& op);
  int prepare(const RoutedLinear& op);
  void execute(const Linear& op, Worker& worker);
  void execute(const AddNormed& op, Worker& worker);
  void execute(const SigmoidGate& op, Worker& worker);
  void execute(const AddMedia& op, Worker& worker);
  void execute(const Attention& op, Worker& worker);
  void execute(const DeltaNet& op, Worker& worker);
  void execute(const Experts& op, Worker& worker);
  void execute(const RoutedLinear& op, Worker& worker);

  const Tasks& tasks_;
  std::vector<Op> ops_;
  int rows_ = 0, threads_ = 1;
  Step step_{};
  std::vector<Segment> segments_;
  std::vector<int> segment_of_row_;
  Assignments assignments_;
  std::vector<AdapterGroup> adapter_groups_;
  std::vector<const Adapter*> adapter_of_row_;
  Scratch packed_, expert_rows_, low_rows_;
  std::vector<Scratch> thread_scratch_;
  const void* last_weight_ = nullptr;
  std::unordered_map<const void*, Linear> successors_;  // by weight
};

// Fills `op`'s weights, which must be zeros, from bfloat16 ones. False if int16 does not hold them well enough.
bool convert(const Conversion& tasks, const void* weights, const Linear& op, int threads);

std::vector<int> sample(const InstructionSet& isa, Rows logits, int vocabulary, const std::vector<Draw>& draws,
                        int threads);

}  // namespace manymodal
