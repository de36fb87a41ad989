#include "experts.h"

#include <algorithm>
#include <cmath>

namespace manymodal {

// Always returns a valid index, even among NaNs.
static int take_best(float* values, int count) {
  const int best = std::max_element(values, values + count) - values;
  values[best] = -INFINITY;
  return best;
}

static float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

static void keep_best_groups(const Routing& routing, float* merits, float* ratings) {
  const int size = routing.experts / routing.groups;
  for (int group = 0; group < routing.groups; group++) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; i++) {
      second = std::max(second, std::min(first, merits[i]));
      first = std::max(first, merits[i]);
    }
    ratings[group] = routing.bias ? first + second : first;
  }
  for (int i = 0; i < routing.chosen_groups; i++) take_best(ratings, routing.groups);
  for (int group = 0; group < routing.groups; group++)
    if (ratings[group] != -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
}

void Assignments::reserve(const Routing& routing, int rows) {
  const size_t count = std::max(expert.size(), (size_t)rows * routing.per_row());
  expert.resize(count), place.resize(count), weight.resize(count), row_at.resize(count);
  busy.reserve(routing.experts + routing.shared);
  next_place_.reserve(routing.experts + routing.shared);
}

void Assignments::route(const Routing& routing, const float* logits, int row, float* scratch) {
  const int count = routing.experts;
  float *scores = scratch, *merits = scratch + count;
  const float highest = *std::max_element(logits, logits + count);
  float total = 0;
  for (int i = 0; i < count; i++) total += scores[i] = routing.sigmoid ? sigmoid(logits[i]) : std::exp(logits[i] - highest);
  for (int i = 0; i < count; i++) {
    if (!routing.sigmoid) scores[i] /= total;
    merits[i] = routing.bias ? scores[i] + routing.bias[i] : scores[i];
  }
  if (routing.groups > 1) keep_best_groups(routing, merits, scratch + 2 * count);

  int* experts = &expert[row * routing.per_row()];
  float* weights = &weight[row * routing.per_row()];
  float chosen_total = 1e-20f;
  for (int rank = 0; rank < routing.chosen; rank++) {
    experts[rank] = take_best(merits, count);
    chosen_total += weights[rank] = scores[experts[rank]];
  }
  for (int rank = 0; rank < routing.chosen; rank++) weights[rank] *= routing.scale / (routing.normalise ? chosen_total : 1);
  for (int i = 0; i < routing.shared; i++) {
    experts[routing.chosen + i] = count + i;
    weights[routing.chosen + i] = routing.gated_shared ? sigmoid(logits[count]) : 1;
  }
}

void Assignments::gather(const Routing& routing, int rows) {
  const int count = rows * routing.per_row();
  next_place_.assign(routing.experts + routing.shared, 0);
  for (int i = 0; i < count; i++) next_place_[expert[i]]++;
  busy.clear();
  for (int e = 0, first = 0; e < (int)next_place_.size(); e++) {
    const int assigned = next_place_[e];
    if (assigned) busy.push_back({e, first, assigned});
    next_place_[e] = first;
    first += assigned;
  }
  for (int i = 0; i < count; i++) row_at[place[i] = next_place_[expert[i]]++] = i / routing.per_row();
}

}  // namespace manymodal
