// What every operation's plan has: loaded steps, outputs, a workspace size, and an account of itself.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "src/backend/backend.h"

namespace moiety::ops {

struct Output {
  DType type;
  std::vector<i64> shape;
};

// A plan's steps, in launch order.
class Steps {
 public:
  explicit Steps(const Backend& backend) : backend_(backend) {}

  const Backend& backend() const { return backend_; }

  template <class Kind>
  const Kind* add(const char* name, std::unique_ptr<Kind> step) {
    const Kind* const added = step.get();
    listed_.push_back({name, added});
    owned_.push_back(std::move(step));
    return added;
  }

  // For a step that is launched before the others, but depends on what they chose.
  template <class Kind>
  const Kind* add_first(const char* name, std::unique_ptr<Kind> step) {
    const Kind* const added = add(name, std::move(step));
    std::rotate(listed_.begin(), listed_.end() - 1, listed_.end());
    return added;
  }

 private:
  friend class Plan;

  struct Named {
    std::string name;
    const AnyStep* step;
  };

  const Backend& backend_;
  std::vector<std::unique_ptr<AnyStep>> owned_;
  std::vector<Named> listed_;
};

// Immutable once constructed, so any number of threads may run it.
class Plan : protected Steps {
 public:
  virtual ~Plan() = default;

  const char* operation() const { return operation_; }
  size_t workspace_bytes() const { return workspace_bytes_; }
  std::span<const Output> outputs() const { return outputs_; }
  // JSON. Most plans are never asked, so it is written on first use.
  const std::string& explanation() const;

 protected:
  Plan(const char* operation, const Backend& backend) : Steps(backend), operation_(operation) {}

  // For a part of the plan that adds steps of its own.
  Steps& steps() { return *this; }

  // Lists the steps of a plan that this one holds and runs, with `prefix` before their names.
  void include(const char* prefix, const Plan& part);

  // Ends a constructor. Loading waits for compilation, so it comes after every step has started its own.
  void load(std::vector<Output> outputs, size_t workspace_bytes, i32 chunks = 1);

 private:
  std::string to_json() const;

  const char* operation_;
  std::vector<Output> outputs_;
  size_t workspace_bytes_ = 0;
  i32 chunks_ = 1;
  mutable std::once_flag explained_;
  mutable std::string explanation_;
};

}  // namespace moiety::ops
