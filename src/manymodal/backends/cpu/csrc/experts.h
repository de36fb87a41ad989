// Which experts each row goes to, and the rows gathered by expert.
#pragma once
#include <vector>

#include "ops.h"

namespace manymodal {

// Mirrors Routing in ops.py.
struct Routing {
  int experts, chosen, shared, groups, chosen_groups;
  bool sigmoid, normalise, gated_shared;
  float scale;
  const float* bias;

  int per_row() const { return chosen + shared; }
};

// A matrix for each expert, all of one shape. Their rows are set for each run.
struct MatrixStack {
  std::vector<Linear> experts;
};

struct Experts {
  Rows source, logits, target;
  const MatrixStack *up, *down;
  Norm norm;
  Routing routing;
  // Kept with the operation, because a thread that lags may read it after later layers have routed.
  mutable int busy_count = 0;
};

// Target row i is source row i / per_row times the matrix of expert_ids[i].
struct RoutedLinear {
  Rows source, target;
  const MatrixStack* stack;
  const int* expert_ids;
  int per_row;
};

class Assignments {
 public:
  struct Busy {
    int expert, first, count;
  };

  void reserve(int experts, int count);
  // `scratch` holds 2 x experts + groups floats.
  void route(const Routing& routing, const float* logits, int row, float* scratch);
  void gather(int experts, int rows, int per_row);

  // By row x per_row + rank: the expert, its weight, and the place in `row_at`.
  std::vector<int> expert, place;
  std::vector<float> weight;
  std::vector<int> row_at;  // rows in order of expert
  std::vector<Busy> busy;

 private:
  std::vector<int> next_place_;
};

}  // namespace manymodal
