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

static void keep_best_groups(const Routing& routing, float* choice_scores, float* ratings) {
  const int size = routing.experts / routing.groups;
  for (int group = 0; group < routing.groups; group++) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; i++) {
      second = std::max(second, std::min(first, choice_scores[i]));
      first = std::max(first, choice_scores[i]);
    }
    ratings[group] = routing.bias ? first + second : first;
  }
  for (int i = 0; i < routing.chosen_groups; i++) take_best(ratings, routing.groups);
  for (int group = 0; group < routing.groups; group++)
    if (ratings[group] != -INFINITY) std::fill_n(choice_scores + group * size, size, -INFINITY);
}

void Assignments::reserve(int experts, int count) {
  const size_t size = std::max(expert.size(), (size_t)count);
  expert.resize(size), place.resize(size), weight.resize(size), row_at.resize(size);
  busy.reserve(experts);
  next_place_.reserve(experts);
}

void Assignments::route(const Routing& routing, const float* logits, int row, float* scratch) {
  const int count = routing.experts;
  float *scores = scratch, *choice_scores = scratch + count;
  const float highest = *std::max_element(logits, logits + count);
  float total = 0;
  for (int i = 0; i < count; i++) total += scores[i] = routing.sigmoid ? sigmoid(logits[i]) : std::exp(logits[i] - highest);
  for (int i = 0; i < count; i++) {
    if (!routing.sigmoid) scores[i] /= total;
    choice_scores[i] = routing.bias ? scores[i] + routing.bias[i] : scores[i];
  }
  if (routing.groups > 1) keep_best_groups(routing, choice_scores, scratch + 2 * count);

  int* experts = &expert[row * routing.per_row()];
  float* weights = &weight[row * routing.per_row()];
  float chosen_total = 1e-20f;
  for (int rank = 0; rank < routing.chosen; rank++) {
    experts[rank] = take_best(choice_scores, count);
    chosen_total += weights[rank] = scores[experts[rank]];
  }
  for (int rank = 0; rank < routing.chosen; rank++) weights[rank] *= routing.scale / (routing.normalise ? chosen_total : 1);
  for (int i = 0; i < routing.shared; i++) {
    experts[routing.chosen + i] = count + i;
    weights[routing.chosen + i] = routing.gated_shared ? sigmoid(logits[count]) : 1;
  }
}

void Assignments::gather(int experts, int rows, int per_row) {
  const int count = rows * per_row;
  next_place_.assign(experts, 0);
  for (int i = 0; i < count; i++) next_place_[expert[i]]++;
  busy.clear();
  for (int e = 0, first = 0; e < (int)next_place_.size(); e++) {
    const int assigned = next_place_[e];
    if (assigned) busy.push_back({e, first, assigned});
    next_place_[e] = first;
    first += assigned;
  }
  for (int i = 0; i < count; i++) row_at[place[i] = next_place_[expert[i]]++] = i / per_row;
}

}  // namespace manymodal
