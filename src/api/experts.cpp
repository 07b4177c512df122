#include "src/api/experts.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "src/api/overlap.h"

namespace moiety::api {
namespace {

template <class T>
void require_count(const char* name, const T* array, i32 count, i32 least) {
  if (count < least || count > kMaxExperts) {
    fail(MOIETY_BAD_VALUE, "there are ", count, " experts; expected ", least, " to ", kMaxExperts);
  }
  if (array == nullptr && count > 0) fail(MOIETY_BAD_VALUE, name, " is null; expected ", count, " of them");
}

Tensor read_matrix(i32 expert, const moiety_tensor& given, const Tensor& like) {
  const std::string name = "expert " + std::to_string(expert);
  Tensor matrix =
      read_tensor(name.c_str(), &given, Types::like(like), {{like.shape[0], like.shape[1]}, {&like}});
  require_device(matrix, like);
  matrix.name = nullptr;
  return matrix;
}

}  // namespace

SeparateExperts SeparateExperts::from_pointers(const moiety_tensor* like, void* const* pointers, i32 count) {
  require_count("pointers", pointers, count, 0);
  if (like == nullptr) fail(MOIETY_BAD_VALUE, "like is null; expected a tensor");
  // The address in `like` is not used, and may be anything. This one is never read.
  alignas(kVectorBytes) static char nowhere;
  moiety_tensor given = *like;
  given.data = &nowhere;
  given.byte_offset = 0;
  const Tensor model = read_tensor("like", &given, or_fp8(kFloats, like), {{"N", "K"}});

  std::vector<Tensor> matrices;
  matrices.reserve(count);
  for (i32 expert = 0; expert < count; ++expert) {
    given.data = pointers[expert];
    matrices.push_back(read_matrix(expert, given, model));
  }
  return {model, std::move(matrices)};
}

SeparateExperts SeparateExperts::from_tensors(const moiety_tensor* tensors, i32 count) {
  require_count("tensors", tensors, count, 1);
  const Tensor model = read_tensor("expert 0", tensors, or_fp8(kFloats, tensors), {{"N", "K"}});

  std::vector<Tensor> matrices;
  matrices.reserve(count);
  for (i32 expert = 0; expert < count; ++expert)
    matrices.push_back(read_matrix(expert, tensors[expert], model));
  return {model, std::move(matrices)};
}

SeparateExperts::SeparateExperts(const Tensor& like, std::vector<Tensor> matrices)
    : stack_{.device = like.device,
             .type = like.type,
             .rank = 3,
             .shape = {static_cast<i32>(matrices.size()), like.shape[0], like.shape[1]}},
      storage_(storage_of(like)),
      first_{nullptr, like.strides[0], like.strides[1]},
      by_address_(std::move(matrices)) {
  table_.reserve(by_address_.size());
  for (const Tensor& matrix : by_address_) {
    table_.push_back(matrix.matrix());
    if (matrix.strides != like.strides || storage_of(matrix) != storage_) storage_ = Storage::strided;
    longest_span_ = greater(longest_span_, matrix.end_byte - matrix.first_byte);
  }
  if (!table_.empty()) first_ = std::ranges::min(table_, std::less<void*>(), &Matrix::data);
  std::ranges::sort(by_address_, {}, begin_of);
}

ops::Weights SeparateExperts::weights() const { return {{.first = first_}, table_}; }

bool SeparateExperts::overlaps(const Tensor& other) const {
  const auto from = std::ranges::upper_bound(by_address_, begin_of(other) - longest_span_, {}, begin_of);
  const auto to = std::ranges::lower_bound(from, by_address_.end(), end_of(other), {}, begin_of);
  return std::any_of(from, to, [&](const Tensor& matrix) { return overlap(matrix, other); });
}

bool SeparateExperts::overlaps_itself() const {
  std::call_once(verdict_->reached, [this] { verdict_->overlaps = any_pair_overlaps(); });
  return verdict_->overlaps;
}

bool SeparateExperts::any_pair_overlaps() const {
  for (auto matrix = by_address_.begin(); matrix != by_address_.end(); ++matrix) {
    if (api::overlaps_itself(*matrix)) return true;
    for (auto later = matrix + 1; later != by_address_.end() && begin_of(*later) < end_of(*matrix); ++later) {
      if (overlap(*matrix, *later)) return true;
    }
  }
  return false;
}

}  // namespace moiety::api
