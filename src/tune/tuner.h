// The known winners and the open scopes, as tuning.h describes them. Thread-safe.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>

#include "src/tune/file.h"
#include "src/tune/measure.h"

namespace moiety::tune {

struct Gpu {
  const DeviceProfile& device;  // its address tells one GPU from another of its kind
  std::string_view sources;     // the digest of the kernels' text
  std::function<std::unique_ptr<Bench>()> make_bench;
};

class Tuner {
  struct OpenScope {
    std::filesystem::path path;  // empty if winners are not saved
    bool measures;
    Winners saved;
    std::set<std::string> failed;  // keys, so that each costs one attempt and one warning
    std::vector<Measurement> measurements;
    std::map<const DeviceProfile*, std::unique_ptr<Bench>> benches;
  };

 public:
  using Scope = std::list<OpenScope>::iterator;

  // `path` may be empty.
  Scope begin(const std::filesystem::path& path, bool measures);
  std::string report(Scope scope);
  void end(Scope scope);
  void forget();

  // A tactic that can run the problem, or an empty name to leave the choice to the cost model.
  std::string tactic_for(const Problem& problem, const Gpu& gpu);

 private:
  struct Known {
    std::string tactic;
    std::filesystem::path file;  // empty if it was measured here
  };

  bool measuring() const { return !scopes_.empty() && scopes_.back().measures; }
  std::string look_up(const std::string& key, const Problem& problem, const DeviceProfile& device);
  void warn_if_stale(const std::string& key);
  static const Measurement* try_measuring(OpenScope& scope, const std::string& key, Problem problem,
                                          const Gpu& gpu);
  static void save(OpenScope& scope, const std::string& key, const std::string& tactic);

  // Taken first, and held while measuring: two contests at once would spoil each other's times. It guards
  // what the scopes hold. Changing their list takes both.
  std::mutex contest_mutex_;
  // Held only briefly. Outside a measuring scope, planning takes no other.
  std::mutex mutex_;
  std::list<OpenScope> scopes_;  // the innermost last
  std::map<std::string, Known> known_;
  std::set<std::filesystem::path> stale_files_;  // already warned of
};

// The process's tuner. It starts with the winners of MOIETY_TUNING_FILE.
Tuner& tuner();

}  // namespace moiety::tune
