// The most recently used plans of one operation, so that planning on every call is cheap.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "src/ops/core/problem.h"
#include "src/tune/generation.h"

namespace moiety::api {

template <class Operation>
class PlanCache {
 public:
  using Shared = std::shared_ptr<const Operation>;

  struct Key {
    typename Operation::Problem problem;
    typename Operation::Options options;
    u64 generation = tune::generation;  // plans of earlier ones are never found again, and age out

    bool operator==(const Key&) const = default;
  };

  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  // `make` compiles, so it runs without the lock. Threads that miss together each call it; the first to
  // finish wins.
  template <class Make>
  Shared get(const Key& key, Make make) {
    if (Shared found = find(key)) return found;
    return insert(key, make());
  }

 private:
  // A problem seldom comes with several sets of options, so they need not be hashed.
  struct Hash {
    size_t operator()(const Key& key) const { return ops::hash_of(key.problem); }
  };
  struct Entry {
    Key key;
    Shared plan;
  };

  Shared find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    by_use_.splice(by_use_.begin(), by_use_, found->second);
    return found->second->plan;
  }

  Shared insert(const Key& key, const Shared& plan) {
    // Declared before the lock, so that a plan that lost the race or is evicted is destroyed after it.
    std::list<Entry> outside{{key, plan}};
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = index_.try_emplace(key, outside.begin());
    if (!is_new) return place->second->plan;
    by_use_.splice(by_use_.begin(), outside);
    if (by_use_.size() > capacity_) {
      index_.erase(by_use_.back().key);
      outside.splice(outside.begin(), by_use_, std::prev(by_use_.end()));
    }
    return plan;
  }

  size_t capacity_;
  std::mutex mutex_;
  std::list<Entry> by_use_;  // the latest first
  std::unordered_map<Key, typename std::list<Entry>::iterator, Hash> index_;
};

}  // namespace moiety::api
