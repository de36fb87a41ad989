// Which experts each row goes to, and the rows gathered by expert.
#pragma once
#include <vector>

#include "ops.h"

namespace manymodal {

// Mirrors Routing in interface.py.
struct Routing {
  int experts, chosen, shared, groups, chosen_groups;
  bool sigmoid, normalise, gated_shared;
  float scale;
  const float* bias;

  int per_row() const { return chosen + shared; }
};

struct Experts {
  Rows source, logits, target;
  std::vector<Linear> up, down;  // by expert, all of one shape; their rows are set for each run
  Routing routing;
  // Kept with the operation, because a thread that lags may read it after later layers have routed.
  mutable int busy_count = 0;
};

class Assignments {
 public:
  struct Busy {
    int expert, first, count;
  };

  void reserve(const Routing& routing, int rows);
  // `scratch` holds 2 x experts + groups floats.
  void route(const Routing& routing, const float* logits, int row, float* scratch);
  void gather(const Routing& routing, int rows);

  // By row x per_row + rank: the expert, its weight, and the place in `row_at`.
  std::vector<int> expert, place;
  std::vector<float> weight;
  std::vector<int> row_at;  // rows in order of expert
  std::vector<Busy> busy;

 private:
  std::vector<int> next_place_;
};

}  // namespace manymodal
