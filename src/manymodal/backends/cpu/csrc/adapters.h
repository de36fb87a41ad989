// A matrix's LoRA adapters, and a batch's rows gathered by adapter.
#pragma once
#include <unordered_map>
#include <vector>

#include "ops.h"

namespace manymodal {

class Adapters {
 public:
  // With no updates it is removed.
  void set(int id, const void* down, std::vector<LowRank> updates);
  const Adapter* find(int id) const;
  bool empty() const { return by_id_.empty(); }
  int highest_rank() const { return highest_rank_; }

 private:
  struct Entry {
    Adapter adapter;
    std::vector<LowRank> updates;
  };
  std::unordered_map<int, Entry> by_id_;
  int highest_rank_ = 0;  // that it has ever held
};

// A few rows of one adapter, which read its factors together.
struct AdapterGroup {
  int id, count, rows[kAdapterRows];
};

// Rows of the base model, whose id is 0, are in no group. `ids` may be null if all are such.
void group_by_adapter(const int* ids, int rows, std::vector<AdapterGroup>& groups);

}  // namespace manymodal
