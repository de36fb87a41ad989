// A list of operations that runs in one call, so that a decode step pays for Python once.
#pragma once
#include <tuple>
#include <variant>
#include <vector>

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

using SegmentSpec = std::tuple<int, int, std::vector<int>>;  // past tokens, rows, block table

using Op = std::variant<Linear, AddNormed, Attention, Experts>;

class Program {
 public:
  explicit Program(const Tasks& tasks) : tasks_(tasks) {}
  void add(const Op& op) { ops_.push_back(op); }
  void run(int rows, const std::vector<SegmentSpec>& specs, const Rotation& rotation, int threads);

 private:
  struct Product {
    Linear op;
    int rows, first_packed_row;
  };

  void read_segments(const std::vector<SegmentSpec>& specs);
  template <class Part>
  void multiply(Worker& worker, int count, int panels, Part part);
  // Each checks its operation against the batch, reserves its memory and returns its number of phases.
  int prepare(const Linear& op);
  int prepare(const AddNormed& op);
  int prepare(const Attention& op);
  int prepare(const Experts& op);
  void execute(const Linear& op, Worker& worker);
  void execute(const AddNormed& op, Worker& worker);
  void execute(const Attention& op, Worker& worker);
  void execute(const Experts& op, Worker& worker);

  const Tasks& tasks_;
  std::vector<Op> ops_;
  int rows_ = 0, most_pages_ = 0, highest_block_ = 0;
  Rotation rotation_{};
  std::vector<Segment> segments_;
  std::vector<int> segment_of_row_;
  Assignments assignments_;
  Scratch packed_, expert_rows_;
  std::vector<Scratch> thread_scratch_;
};

// Fills `op`'s weights, which must be zeros, from bfloat16 ones. False if int16 does not hold them well enough.
bool convert(const Conversion& tasks, const void* weights, const Linear& op, int threads);

std::vector<int> sample(const InstructionSet& isa, Rows logits, int vocabulary, const std::vector<Draw>& draws,
                        int threads);

}  // namespace manymodal
