#pragma once

#include <map>

#include "plan/plan.h"

namespace tenon {

/// Keeps the plans that ran most recently.
template <class Key>
class PlanCache {
 public:
  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  /// The plan for `key`, made by `build()` if it is not kept. A hit allocates nothing.
  template <class Build>
  Plan& get(const Key& key, const Build& build) {
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      if (entries_.size() >= capacity_) {
        entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
      }
      found = entries_.emplace(key, Entry{build(), 0}).first;
    }
    found->second.last_use = ++clock_;
    return found->second.plan;
  }

  /// The least key that is kept and is not less than `key`, or null.
  const Key* first_from(const Key& key) const {
    const auto found = entries_.lower_bound(key);
    return found == entries_.end() ? nullptr : &found->first;
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    Plan plan;
    int64_t last_use;
  };

  size_t capacity_;
  int64_t clock_ = 0;
  std::map<Key, Entry> entries_;
};

}  // namespace tenon
