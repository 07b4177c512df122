#pragma once

#include "kernels/common/plans/wgmma_plan.h"
#include "kernels/common/plans/wgrad_plan.h"
#include "src/plan/device.h"

namespace moiety::cuda {

// The wgmma kernel's argument, with its TMA descriptors. The device must be current.
wgmma::Arguments wgmma_arguments(const GemmSpec& spec, const wgmma::Tactic& tactic, const GemmParams& params,
                                 const DeviceProfile& device);

// Likewise, for a wgrad whose other arguments are set.
void add_tensor_maps(wgrad::Arguments& args, const WgradSpec& spec, const wgrad::WgmmaTactic& tactic);

}  // namespace moiety::cuda
