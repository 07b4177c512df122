#pragma once

#include "kernels/common/activations/activation.h"
#include "moiety/moiety.h"

namespace moiety::api {

struct CheckedActivation {
  Activation kind;
  GateLayout layout;
  ActivationParams params;  // with the kind's defaults filled in
};

// `usual` stands for MOIETY_ACTIVATION_DEFAULT.
CheckedActivation read_activation(const moiety_activation& given, Activation usual);

// Whether the kind uses alpha, beta or limit.
bool has_parameters(Activation kind);

// A null layout is gate_up. On failure `activation` is unchanged.
void parse_activation(const char* kind, const char* layout, moiety_activation& activation);

}  // namespace moiety::api
