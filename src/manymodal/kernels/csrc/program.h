// A list of operations that runs in one call, so that a decode step pays for Python once.
#pragma once
#include <tuple>
#include <variant>
#include <vector>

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

class Program {
 public:
  explicit Program(const Tasks& tasks) : tasks_(tasks) {}
  void add(const std::variant<Linear, Attention>& op) { ops_.push_back(op); }
  void run(int rows, const std::vector<SegmentSpec>& specs, const Rotation& rotation, int threads);

 private:
  void prepare(int rows, const std::vector<SegmentSpec>& specs, const Rotation& rotation, int threads);
  void execute(const Linear& op, Worker& worker);
  void execute(const Attention& op, Worker& worker);

  const Tasks& tasks_;
  std::vector<std::variant<Linear, Attention>> ops_;
  int rows_ = 0;
  Rotation rotation_{};
  std::vector<Segment> segments_;
  std::vector<int> segment_of_row_;
  Scratch packed_;
  std::vector<Scratch> thread_scratch_;
};

std::vector<int> sample(const InstructionSet& isa, Rows logits, int vocabulary, const std::vector<Draw>& draws,
                        int threads);

}  // namespace manymodal
