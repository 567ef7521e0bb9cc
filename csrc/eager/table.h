// The calls that have been seen, by key. The GIL guards it.
#pragma once

#include <random>

#include "call.h"

namespace normops::eager {

class Table {
 public:
  static constexpr size_t kCapacity = 8192;

  size_t size() const { return calls_.size(); }

  std::shared_ptr<Call> find(const Key& key) const {
    const auto found = calls_.find(key);
    return found == calls_.end() ? nullptr : found->second;
  }

  // A full table evicts one call, at random. Evicting the least recently used would make a loop over slightly more
  // calls than fit miss every time. Destroying a call may run Python, so that waits until the table is in order.
  void insert(const Key& key, const std::shared_ptr<Call>& call) {
    const auto [entry, is_new] = calls_.try_emplace(key, call);
    if (!is_new) return;  // another thread came first
    if (keys_.size() < kCapacity) return keys_.push_back(&entry->first);
    const Key* victim = std::exchange(keys_[random_() % kCapacity], &entry->first);
    const auto evicted = calls_.extract(*victim);
  }

  void clear() {
    keys_.clear();
    const auto evicted = std::exchange(calls_, {});
  }

 private:
  std::unordered_map<Key, std::shared_ptr<Call>, Key::Hash> calls_;
  std::vector<const Key*> keys_;  // of `calls_`, to draw from
  std::minstd_rand random_;
};

}  // namespace normops::eager
