#include "src/ops/moe/expert_gemms.h"

namespace moiety::ops {

ExpertGemms::ExpertGemms(const Backend& backend, const FeedForward& experts,
                         const UpAndDown<GemmProblem>& given, UpAndDown<std::string_view> tactics,
                         UpAndDown<WeighedRows> weighed_rows)
    : UpAndDown(given) {
  // The activations are scaled in blocks, which an epilogue can do, unless that would rule out fast sums.
  const ScaleSpan hidden_span =
      experts.down.fast_accumulation ? RecodedInput::usual_span(experts.down) : ScaleSpan::block;
  const bool needs_whole_rows = hidden_span == ScaleSpan::row && !experts.down.static_scale;
  x = RecodedInput(backend, experts.up, up, RecodedInput::usual_span(experts.up), tactics.up,
                   weighed_rows.up);
  hidden = RecodedInput(backend, experts.down, down, hidden_span, tactics.down, weighed_rows.down);
  ordered_x = OrderedInput(backend, experts.up, up);
  ordered_hidden = OrderedInput(backend, experts.down, down);
  up.spec.requantizes = is_fp8(hidden.spec().output) && experts.down.form.is_fp8() && !needs_whole_rows &&
                        !down.spec.lora.present();  // which reads the activations before they are quantized
  up.spec.requantizes = up.spec.requantizes && backend.has_tensor_cores_for(up, tactics.up);
}

}  // namespace moiety::ops
