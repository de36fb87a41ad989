#include "adapters.h"

#include <algorithm>
#include <utility>

namespace manymodal {

void Adapters::set(int id, const void* down, std::vector<LowRank> updates) {
  by_id_.erase(id);
  if (updates.empty()) return;
  int rank = 0;
  for (const LowRank& update : updates) rank = std::max(rank, update.first_rank + update.rank);
  highest_rank_ = std::max(highest_rank_, rank);
  Entry& entry = by_id_[id];
  entry.updates = std::move(updates);
  entry.adapter = {down, rank, entry.updates.data(), (int)entry.updates.size()};
}

const Adapter* Adapters::find(int id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : &found->second.adapter;
}

void group_by_adapter(const int* ids, int rows, std::vector<AdapterGroup>& groups) {
  groups.clear();
  if (!ids) return;
  std::vector<std::pair<int, int>> in_order;
  for (int row = 0; row < rows; row++)
    if (ids[row]) in_order.emplace_back(ids[row], row);
  std::sort(in_order.begin(), in_order.end());
  for (const auto& [id, row] : in_order) {
    if (groups.empty() || groups.back().id != id || groups.back().count == kAdapterRows) groups.push_back({id, 0, {}});
    groups.back().rows[groups.back().count++] = row;
  }
}

}  // namespace manymodal
