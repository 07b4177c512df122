#include "src/ops/moe/backward.h"

#include "src/ops/core/named_tactic.h"

#include "src/ops/routing/combine.h"

namespace moiety::ops {
namespace {

constexpr ForGradients<DType> kNoGradients{};

bool wanted(DType gradient) { return gradient != DType::none; }

}  // namespace

struct FusedMoeBackward::Run {
  const Operands& operands;
  std::byte* workspace;
  Stream stream;
  SortParams sort;
  GemmParams dglu, dx;
  recode::Params fp8_dz;  // where dx reads it, if it is quantized
};

FusedMoeBackward::FusedMoeBackward(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      dout_{problem.layer.input, problem.layer.hidden()},
      x_{problem.layer.input, problem.layer.hidden()},
      lora1_("lora1", problem.layer.experts.up.lora, problem.gradients.lora1),
      lora2_("lora2", problem.layer.experts.down.lora, problem.gradients.lora2) {
  if (DgluPass::fits(problem.layer)) choose_wgrads(options, true);
  quantizes_in_dglu_ = d_w1_.is_in_bands() && d_w2_.is_in_bands();
  if (!quantizes_in_dglu_) choose_wgrads(options, false);
  if (multiplies_by_w1()) choose_dx(options);
  add_down_steps(options);
  add_up_steps(options);

  const i32 experts = problem.layer.experts.count();
  const size_t uploaded =
      dglu_.table_bytes() + dx_.table_bytes() + dglu_.counter_bytes() + dx_.counter_bytes();
  if (uploaded > 0) upload_ = add_first("upload", backend.upload(uploaded));
  if (problem.gradients != kNoGradients)
    sort_ = add_first("sort", backend.sort({planned_rows(), experts, options.max_sms}));
  load(gradient_outputs(), lay_out_workspace(uploaded));
}

// As the forward pass does, it leaves a projection with an adapter in 16 bits.
void FusedMoeBackward::choose_wgrads(const Options& options, bool offers_operands) {
  using enum WgradProduct::Offered;
  const MoeProblem& p = problem_.layer;
  const auto wgrad_of = [&](const Projection& w, WgradSpec spec,
                            WgradProduct::Offered offered) -> WgradProduct {
    if (!wanted(spec.output)) return {};
    spec.input = p.input;
    spec.dy_storage = spec.x_storage = Storage::row_major;
    return {backend(),
            {spec, planned_rows(), w.experts, w.n, w.k, options.max_sms},
            w.may_quantize && !w.lora.present(),
            options.wgrad_tactic,
            offers_operands ? offered : neither};
  };
  d_w1_ = wgrad_of(p.experts.up,
                   {.output = problem_.gradients.w1,
                    .gathered = p.weight_on_input ? Gathered::neither : Gathered::x,
                    .accumulate = problem_.adds_to_d_w1,
                    .out_storage = problem_.d_w1_storage},
                   dy);
  d_w2_ = wgrad_of(p.experts.down,
                   {.output = problem_.gradients.w2,
                    .gathered = Gathered::dy,
                    .accumulate = problem_.adds_to_d_w2,
                    .out_storage = problem_.d_w2_storage},
                   x);
}

void FusedMoeBackward::choose_dx(const Options& options) {
  const MoeProblem& p = problem_.layer;
  const GemmSpec spec{.input = p.input,
                      .output = p.input,
                      .activation = Activation::identity,
                      .x_storage = Storage::row_major,
                      .out_storage = Storage::row_major};
  GemmProblem gemm = p.experts.up.backward(spec, planned_rows());
  gemm.max_sms = options.max_sms;
  dx_ =
      BackwardProduct(backend(), p.experts.up, gemm, planned_rows(), options.dx_tactic, d_w1_.is_in_bands());
}

void FusedMoeBackward::add_down_steps(const Options& options) {
  const MoeProblem& p = problem_.layer;
  const ForGradients<DType>& d = problem_.gradients;
  const bool sums_rows = wanted(d.weights) && !p.weight_on_input;
  const bool multiplies =
      wanted(d.x) || wanted(d.w1) || wanted(d.weights) || wanted(d.bias1) || has_any(d.lora1);
  if (!multiplies && !keeps_activation() && !wanted(d.bias2)) return;

  if (problem_.dout != p.input) {
    const bool vectorized = combines_vectors(problem_.dout_storage, Storage::row_major, p.hidden());
    const CombineSpec spec{p.input, DType::fp32, p.input, vectorized, problem_.dout};
    convert_dout_ = add("convert dout", backend().combine({spec, p.tokens, p.hidden(), options.max_sms}));
  } else if (problem_.dout_storage != Storage::row_major) {
    dout_.copy = add("copy dout", backend().spread(dout_.problem(p.tokens, options.max_sms)));
  }

  const LoraInput aligned{Storage::row_major, planned_rows(), options.max_sms};
  lora2_.add_g(steps(), aligned, multiplies);
  if (multiplies || keeps_activation()) {
    const GemmSpec spec{.input = p.input,
                        .output = p.input,
                        .row_scale = p.weight_on_input ? DType::none : DType::fp32,
                        .activation = Activation::identity,
                        .gather = true,
                        .x_storage = Storage::row_major,
                        .out_storage = p.preactivation_storage,
                        .expert_activation = p.experts.expert_activation,
                        .preactivation = p.input,
                        .gradient = {true, p.experts.activation, p.experts.layout, DType::none,
                                     keeps_activation(), sums_rows}};
    // The activation alone needs only the epilogue.
    dglu_depth_ = multiplies ? p.hidden() : 0;
    GemmProblem gemm = p.experts.down.backward(spec, planned_rows());
    gemm.k = dglu_depth_;
    if (!multiplies) gemm.spec.lora = {};
    gemm.max_sms = options.max_sms;
    const GemmProblem gradient = gemm;
    if (quantizes_in_dglu_) gemm.spec = DgluPass::sums_of(gemm.spec);
    dglu_ = BackwardProduct(backend(), p.experts.down, gemm, p.tokens, options.dglu_tactic);
    with_tactic("dglu_tactic", options.dglu_tactic, [&](std::string_view named) {
      dglu_.add_steps(steps(), {multiplies ? "dglu" : "activate", "quantize w2", "quantize dout"}, named);
    });
    if (quantizes_in_dglu_) {
      const auto by_rows = dx_.takes_offered_dy() ? squares::Scaling::line : squares::Scaling::absent;
      dglu_pass_ = DgluPass(steps(), gradient, {writes_dz(), by_rows});
    }
  }
  if (sums_rows) {
    const bool vectorized = problem_.bias2_storage == Storage::row_major && p.hidden() % kSumVector == 0;
    const RowSumSpec spec = p.experts.down.bias != DType::none
                                ? RowSumSpec{p.input, p.experts.down.bias, vectorized}
                                : RowSumSpec{};
    d_weights_ = add("d_weights", backend().row_sums({spec, planned_rows(), options.max_sms}));
  }
  if (wanted(d.bias2)) d_bias2_ = add_column_sums("d_bias2", p.hidden(), options);
  if (wanted(d.w2)) {
    with_tactic("wgrad_tactic", options.wgrad_tactic, [&](std::string_view named) {
      d_w2_.add_steps(steps(), {"d_w2", "turn dout", "turn activations"}, named);
    });
  }
  lora2_.add_d_a(steps(), aligned);
  lora2_.add_d_b(steps(), aligned, aligned);
}

void FusedMoeBackward::add_up_steps(const Options& options) {
  const MoeProblem& p = problem_.layer;
  const ForGradients<DType>& d = problem_.gradients;
  const bool x_by_vectors = combines_vectors(p.x_storage, Storage::row_major, p.hidden());
  if (wanted(d.bias1)) d_bias1_ = add_column_sums("d_bias1", p.experts.up.n, options);
  if (p.weight_on_input && (wanted(d.w1) || has_any(d.lora1))) {
    const CombineSpec spec{p.input, DType::fp32, p.input, x_by_vectors};
    scale_x_ = add("scale x", backend().combine({spec, planned_rows(), p.hidden(), options.max_sms}));
  } else if (wanted(d.w1) && p.x_storage != Storage::row_major) {
    x_.copy = add("copy x", backend().spread(x_.problem(p.tokens, options.max_sms)));
  }
  if (wanted(d.w1)) {
    with_tactic("wgrad_tactic", options.wgrad_tactic, [&](std::string_view named) {
      d_w1_.add_steps(steps(), {"d_w1", "turn dz", "turn x"}, named, dx_.takes_offered_dy());
    });
  }

  const bool rewrites_x = scale_x_ != nullptr || x_.copy != nullptr;
  const LoraInput x{rewrites_x ? Storage::row_major : p.x_storage, planned_rows(), options.max_sms};
  const LoraInput dz{Storage::row_major, planned_rows(), options.max_sms};
  lora1_.add_d_b(steps(), x, dz);
  lora1_.add_g(steps(), dz, multiplies_by_w1());
  lora1_.add_d_a(steps(), x);
  if (!multiplies_by_w1()) return;
  with_tactic("dx_tactic", options.dx_tactic, [&](std::string_view named) {
    dx_.add_steps(steps(), {"dx", "quantize w1", "quantize dz"}, named);
  });
  if (wanted(d.weights) && p.weight_on_input)
    d_weights_ = add("d_weights",
                     backend().row_sums({{p.input, p.input, x_by_vectors}, planned_rows(), options.max_sms}));
  if (wanted(d.x)) {
    const CombineSpec combine{p.input, p.weights, d.x,
                              combines_vectors(Storage::row_major, problem_.d_x_storage, p.hidden())};
    d_x_ = add("combine", backend().combine({combine, p.tokens, p.hidden(), options.max_sms}));
  }
}

const Step<ColumnSumParams>* FusedMoeBackward::add_column_sums(const char* name, i32 columns,
                                                               const Options& options) {
  const MoeProblem& p = problem_.layer;
  column_sum_bytes_ =
      greater(column_sum_bytes_,
              column_sum_scratch_floats(planned_rows(), p.experts.count(), columns) * sizeof(float));
  const ColumnSumSpec spec = column_sum_spec(p.input, Storage::row_major, columns);
  return add(name,
             backend().column_sums({spec, planned_rows(), p.experts.count(), columns, options.max_sms}));
}

Matrix FusedMoeBackward::rows_at(std::byte* room, i32 columns) const {
  return {room, padded_stride(problem_.layer.input, columns, kCacheLineBytes), 1};
}

size_t FusedMoeBackward::bytes_of_rows(i32 rows, i32 columns) const {
  return static_cast<size_t>(rows) * rows_at(nullptr, columns).row_stride * bytes_of(problem_.layer.input);
}

size_t FusedMoeBackward::lay_out_workspace(size_t uploaded_bytes) {
  if (sort_ == nullptr) return 0;
  const MoeProblem& p = problem_.layer;
  const i32 rows = planned_rows();
  WorkspaceLayout up;
  sorted_ = SortScratch(up, p.experts.count(), rows, true);
  uploaded_ = up.reserve<std::byte>(uploaded_bytes);
  scratch_ = d_w2_scratch_ = column_sums_ =
      up.reserve<std::byte>(std::max({column_sum_bytes_, dglu_.scratch_bytes(), dx_.scratch_bytes(),
                                      d_w1_.bytes(), quantizes_in_dglu_ ? 0 : d_w2_.bytes()}));
  dz_ = up.reserve<std::byte>(dglu_.present() && writes_dz() ? bytes_of_rows(rows, p.experts.up.n) : 0);
  shrunk_ = up.reserve<std::byte>(greater(p.experts.up.lora.bytes(rows), p.experts.down.lora.bytes(rows)));
  if (quantizes_in_dglu_) {
    column_sums_ = up.reserve<std::byte>(column_sum_bytes_);
    fp8_dz_ = up.reserve<std::byte>(dx_.dy_bytes());
  }

  WorkspaceLayout down = up;
  if (quantizes_in_dglu_) d_w2_scratch_ = down.reserve<std::byte>(d_w2_.bytes());
  dout_copy_ =
      down.reserve<std::byte>(convert_dout_ != nullptr || dout_.copy != nullptr ? dout_.bytes(p.tokens) : 0);
  fp8_dout_ = down.reserve<std::byte>(dglu_.dy_bytes());
  activation_ = down.reserve<std::byte>(keeps_activation() ? bytes_of_rows(rows, intermediate()) : 0);
  row_sums_ = down.reserve<float>(static_cast<size_t>(rows) * row_sum_parts());

  const bool by_row = scale_x_ != nullptr || dx_.present();
  up_room_ = up.reserve<std::byte>(
      greater(x_.copy != nullptr ? x_.bytes(p.tokens) : 0, by_row ? bytes_of_rows(rows, p.hidden()) : 0));
  if (!quantizes_in_dglu_) fp8_dz_ = up.reserve<std::byte>(dx_.dy_bytes());
  return greater(down.bytes(), up.bytes());
}

std::vector<Output> FusedMoeBackward::gradient_outputs() const {
  const MoeProblem& p = problem_.layer;
  const ForGradients<DType>& d = problem_.gradients;
  std::vector<Output> outputs{{d.x, {p.tokens, p.hidden()}},
                              {d.w1, {p.experts.count(), p.experts.up.n, p.hidden()}},
                              {d.w2, {p.experts.count(), p.hidden(), intermediate()}},
                              {d.weights, {p.tokens, p.top_k}},
                              {d.bias1, {p.experts.count(), p.experts.up.n}},
                              {d.bias2, {p.experts.count(), p.hidden()}}};
  const auto add_factors = [&](const Lora& lora, const ForFactors<DType>& types, int part, bool exist) {
    for (const Side side : {Side::a, Side::b})
      outputs.push_back(exist ? Output{types[part][side], lora.shape(part, side)} : Output{});
  };
  const Lora& lora1 = p.experts.up.lora;
  add_factors(lora1, d.lora1, 0, !lora1.split);
  for (int part = 0; part < kLoraParts; ++part) add_factors(lora1, d.lora1, part, lora1.split);
  add_factors(p.experts.down.lora, d.lora2, 0, true);
  for (Output& output : outputs) {
    if (!wanted(output.type)) output.shape.clear();
  }
  return outputs;
}

void FusedMoeBackward::run(const Operands& operands, const moiety_launch& launch) const {
  if (sort_ == nullptr) return;
  const MoeProblem& p = problem_.layer;
  const MoeOperands& layer = operands.layer;
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  const i32 rows = layer.tokens * p.top_k;
  SortParams sort = sorted_.params(layer.slots(p), workspace);
  sort.zero_tail = true;  // a step may read the token and the weight of a row that no slot has
  const IndexVector offsets{sort.offsets, 1, DType::int32};
  const Matrix dz = rows_at(dz_.in(workspace), p.experts.up.n);
  Run run{
      .operands = operands,
      .workspace = workspace,
      .stream = launch.stream,
      .sort = sort,
      .dglu = p.experts.down.backward(
          layer.experts.down, {.gather = sort.token_of_row,
                               .offsets = offsets,
                               .out = dz,
                               .row_scale = {sort.weight_of_row, 1},
                               .activation = layer.experts.activation,
                               .expert_activation = layer.experts.expert_activation,
                               .rows = rows,
                               .preactivation = layer.preactivation,
                               .kept_activation = rows_at(activation_.in(workspace), intermediate())}),
      .dx = p.experts.up.backward(
          layer.experts.up,
          {.x = dz, .offsets = offsets, .out = rows_at(up_room_.in(workspace), p.hidden()), .rows = rows})};
  run.dglu.k = dglu_depth_;
  run.fp8_dz = dx_.redirect(run.dx, rows, fp8_dz_.in(workspace));
  if (dglu_.wants_counter()) run.dglu.tile_counter = sort.counters;
  if (dx_.wants_counter()) run.dx.tile_counter = sort.counters + 1;
  sort_->run(sort, launch.stream);  // with no rows it still writes the offsets
  if (upload_ != nullptr && rows > 0) upload(run);
  run_down(run);
  run_up(run);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void FusedMoeBackward::upload(Run& run) const {
  HostBlock block(uploaded_.in(run.workspace));
  const FeedForward::Operands& experts = run.operands.layer.experts;
  dglu_.append_table(block, run.dglu, experts.down);
  dx_.append_table(block, run.dx, experts.up);
  dglu_.append_counters(block, run.dglu);
  dx_.append_counters(block, run.dx);
  block.send(*upload_, run.stream);
}

LoraRun FusedMoeBackward::lora_run(const Run& run, const Projection& w,
                                   const Projection::Operands& operands) const {
  return {w.lora,         operands.lora, run.operands.layer.adapters, run.sort.token_of_row,
          run.dx.offsets, run.dx.rows,   shrunk_.in(run.workspace),   run.stream};
}

void FusedMoeBackward::run_down(Run& run) const {
  const MoeProblem& p = problem_.layer;
  auto& [operands, workspace, stream, sort, dglu, dx, fp8_dz] = run;
  const Slots& slots = sort.slots;
  std::byte* const scratch = scratch_.in(workspace);

  Matrix dout = dout_.of(operands.dout, slots.tokens, dout_copy_.in(workspace), stream);
  if (convert_dout_ != nullptr) {
    dout = {dout_copy_.in(workspace), dout_.stride(), 1};
    convert_dout_->run({.out = dout, .tokens = slots.tokens, .columns = p.hidden(), .addend = operands.dout},
                       stream);
  }
  const LoraRun lora = lora_run(run, p.experts.down, operands.layer.experts.down);
  const GatheredRows dy{dout, sort.token_of_row};
  const LoraParams expansion = lora2_.run_g(lora, dy);
  const i32 parts = row_sum_parts();
  if (dglu_.present()) {
    dglu.x = dout;
    dglu.row_sums = {row_sums_.in(workspace), parts, 1};
    const recode::Params fp8_dout = dglu_.redirect(dglu, slots.tokens, fp8_dout_.in(workspace));
    GemmParams gemm = dglu;
    if (dglu_pass_.present()) gemm.out = dglu.kept_activation;
    dglu_.run(gemm, operands.layer.experts.down, fp8_dout, scratch, stream, expansion);
  }
  if (dglu_pass_.present())
    dglu_pass_.run(dglu, fp8_dz, d_w1_.offered_image(scratch),
                   d_w2_.offered_image(d_w2_scratch_.in(workspace)), stream);
  if (d_weights_ != nullptr && !p.weight_on_input) {
    d_weights_->run({.parts = dglu.row_sums,
                     .part_count = parts,
                     .slots = slots,
                     .row_of_slot = sort.row_of_slot,
                     .out = operands.d_weights,
                     .output = problem_.gradients.weights,
                     .left = dout,
                     .right = operands.layer.experts.down.bias,
                     .right_by_expert = true,
                     .columns = p.hidden()},
                    stream);
  }
  if (d_bias2_ != nullptr) {
    d_bias2_->run({dout, sort.token_of_row, p.weight_on_input ? nullptr : sort.weight_of_row, dglu.offsets,
                   operands.d_bias2, problem_.gradients.bias2, dglu.rows, p.experts.count(), p.hidden(),
                   reinterpret_cast<float*>(column_sums_.in(workspace))},
                  stream);
  }
  if (d_w2_.present()) {
    d_w2_.run({dout, dglu.kept_activation, sort.token_of_row, dglu.offsets, operands.d_w2, dglu.rows,
               p.experts.count(), p.hidden(), intermediate(), d_w2_scratch_.in(workspace)},
              stream);
  }
  lora2_.run_d_a(lora, operands.d_lora2, {dglu.kept_activation});
  lora2_.run_d_b(lora, operands.d_lora2, {dglu.kept_activation}, dy);
}

void FusedMoeBackward::run_up(Run& run) const {
  const MoeProblem& p = problem_.layer;
  auto& [operands, workspace, stream, sort, dglu, dx, fp8_dz] = run;
  const Slots& slots = sort.slots;
  std::byte* const scratch = scratch_.in(workspace);
  const Matrix& dz = dglu.out;

  if (d_bias1_ != nullptr) {
    d_bias1_->run({dz, nullptr, nullptr, dx.offsets, operands.d_bias1, problem_.gradients.bias1, dx.rows,
                   p.experts.count(), p.experts.up.n, reinterpret_cast<float*>(column_sums_.in(workspace))},
                  stream);
  }
  GatheredRows x{x_.of(operands.layer.x, slots.tokens, up_room_.in(workspace), stream), sort.token_of_row};
  if (scale_x_ != nullptr) {
    x = {rows_at(up_room_.in(workspace), p.hidden())};
    scale_x_->run({.y = operands.layer.x,
                   .weights = {sort.weight_of_row, 1, 0},
                   .out = x.matrix,
                   .rows = {sort.token_of_row, 1, 0, DType::int32},
                   .tokens = dx.rows,
                   .top_k = 1,
                   .columns = p.hidden(),
                   .y_rows = slots.tokens},
                  stream);
  }
  if (d_w1_.present()) {
    d_w1_.run({dz, x.matrix, x.gather, dx.offsets, operands.d_w1, dx.rows, p.experts.count(), p.experts.up.n,
               p.hidden(), scratch},
              stream, fp8_dz);
  }
  const LoraRun lora = lora_run(run, p.experts.up, operands.layer.experts.up);
  lora1_.run_d_b(lora, operands.d_lora1, x, {dz});
  const LoraParams expansion = lora1_.run_g(lora, {dz});
  lora1_.run_d_a(lora, operands.d_lora1, x);
  if (dx_.present()) dx_.run(dx, operands.layer.experts.up, fp8_dz, scratch, stream, expansion);
  if (d_weights_ != nullptr && p.weight_on_input) {
    d_weights_->run({.slots = slots,
                     .row_of_slot = sort.row_of_slot,
                     .out = operands.d_weights,
                     .output = problem_.gradients.weights,
                     .left = operands.layer.x,
                     .right = dx.out,
                     .columns = p.hidden()},
                    stream);
  }
  if (d_x_ != nullptr) {
    d_x_->run({.y = dx.out,
               .weights = p.weight_on_input ? slots.weights : Matrix{},
               .out = operands.d_x,
               .rows = {sort.row_of_slot, p.top_k, 1, DType::int32},
               .tokens = slots.tokens,
               .top_k = p.top_k,
               .columns = p.hidden(),
               .y_rows = dx.rows,
               .consumes_y = true},
              stream);
  }
}

}  // namespace moiety::ops
