// The C ABI apart from plans: the version, separate weights, layers, shards, names, and what bindings need.
#include <memory>

#include "src/api/activation.h"
#include "src/api/experts.h"
#include "src/api/guard.h"
#include "src/api/layer.h"
#include "src/api/router.h"
#include "src/api/shard.h"
#include "src/cpu/interrupt.h"
#include "src/cuda/backend.h"

using moiety::api::cleared;
using moiety::api::guard;
using moiety::api::required;
using moiety::api::SeparateExperts;

const char* moiety_version() { return MOIETY_VERSION; }

void moiety_set_interrupt_check(int32_t (*check)()) { moiety::cpu::set_interrupt_check(check); }

moiety_status moiety_experts_from_pointers(const moiety_tensor* like, void* const* pointers, int32_t count,
                                           moiety_experts** experts) {
  return guard("separate weights", [&] {
    moiety_experts*& handle = cleared("experts", experts);
    handle = new moiety_experts{SeparateExperts::from_pointers(like, pointers, count)};
  });
}

moiety_status moiety_experts_from_tensors(const moiety_tensor* tensors, int32_t count,
                                          moiety_experts** experts) {
  return guard("separate weights", [&] {
    moiety_experts*& handle = cleared("experts", experts);
    handle = new moiety_experts{SeparateExperts::from_tensors(tensors, count)};
  });
}

void moiety_experts_destroy(moiety_experts* experts) { delete experts; }

moiety_status moiety_layer_create(const moiety_layer_config* config, moiety_layer** layer) {
  return guard(moiety::ops::Layer::kName, [&] {
    moiety_layer*& handle = cleared("layer", layer);
    handle = new moiety_layer(moiety::api::whole("config", config));
  });
}

void moiety_layer_destroy(moiety_layer* layer) { delete layer; }

int64_t moiety_layer_num_experts(const moiety_layer* layer) {
  return layer == nullptr ? 0 : layer->all_experts();
}

moiety_status moiety_slice_experts(int64_t experts, moiety_rank rank, moiety_range* range) {
  return guard("slice_experts",
               [&] { required("range", range) = moiety::api::slice_experts(experts, rank); });
}

moiety_status moiety_slice_width(int64_t width, const moiety_activation* activation, moiety_rank rank,
                                 int64_t multiple, moiety_width_slice* slice) {
  return guard("slice_width", [&] {
    required("slice", slice) =
        moiety::api::slice_width(width, required("activation", activation), rank, multiple);
  });
}

moiety_status moiety_activation_parse(const char* kind, const char* layout, moiety_activation* activation) {
  return guard("activation",
               [&] { moiety::api::parse_activation(kind, layout, required("activation", activation)); });
}

moiety_status moiety_score_parse(const char* name, int32_t* score) {
  return guard("router",
               [&] { required("score", score) = moiety::api::parse_score(&required("name", name)); });
}

moiety_status moiety_add_nvrtc_folder(const char* folder) {
  return guard("add_nvrtc_folder", [&] { moiety::cuda::add_nvrtc_folder(&required("folder", folder)); });
}
