#include "src/plan/tma_wgrad.h"

#include "src/plan/refusals.h"

namespace moiety::tma {

void encode_b(wgrad::Arguments& args, const WgradSpec& spec, int depth, int rows_before,
              const Launcher& launcher) {
  const int bytes = bytes_of(spec.input);
  const i64 row_bytes = args.b.row_stride * bytes;
  const Dimension dimensions[] = {{args.n, 0, kCacheLineBytes / bytes},
                                  {depth, row_bytes, depth},
                                  {std::max<i64>(args.rows, 1) + rows_before, row_bytes, 1},
                                  {1, kLowDigitBytes, 1}};
  void* const base = reinterpret_cast<void*>(reinterpret_cast<u64>(args.b.data) - rows_before * row_bytes);
  launcher.encode(args.b_map,
                  {base, bytes, dimensions, Swizzle::over_128, widest_fetch(args.b.data, row_bytes)});
}

void encode_bands(wgrad::Arguments& args, const Launcher& launcher) {
  const auto encode = [&](TensorMap& map, void* codes, i64 lines) {
    const Dimension dimensions[] = {{kBandRows, 0, kBandRows},
                                    {lines, kBandRows, kFp8Block},
                                    {std::max(most_bands(args.rows, args.groups), 1), lines * kBandRows, 1},
                                    {1, kLowDigitBytes, 1}};
    launcher.encode(map, {codes, 1, dimensions, Swizzle::over_128, Fetch::two_lines});
  };
  encode(args.a_map, args.a.data, args.m);
  encode(args.b_map, args.b.data, args.n);
}

bool can_store(const WgradProblem& problem) {
  const WgradSpec& spec = problem.spec;
  const i32 line = spec.out_storage == Storage::column_major ? problem.n : problem.k;
  return spec.output != DType::fp32 && !spec.accumulate && spec.out_storage != Storage::strided &&
         line % (kVectorBytes / bytes_of(spec.output)) == 0;
}

void encode_out(wgrad::Arguments& args, const WgradSpec& spec, const Launcher& launcher) {
  constexpr int kBox = wgrad::kBoxColumns;
  const Matrix& out = args.out.first;
  const int bytes = bytes_of(spec.output);
  const i64 line_bytes =
      (spec.out_storage == Storage::row_major ? out.row_stride : out.column_stride) * bytes;
  const auto [inner, outer] =
      wgrad::runs_along_m(spec) ? std::pair(args.m, args.n) : std::pair(args.n, args.m);
  const auto [low, high] = expert_dimensions(args.out, args.groups, bytes);
  const Dimension dimensions[] = {{inner, 0, kBox}, {outer, line_bytes, kBox}, low, high};
  launcher.encode(args.out_map, {out.data, bytes, dimensions, Swizzle::over_128, Fetch::as_needed});
}

std::string why_not(const WgradProblem& problem, int tile_m) {
  const i32 most_extent = tile_m * 0xfff0;  // a task has 16 bits for each of its places
  const auto [m, n] = extents_of(problem);
  if (std::string reason = why_not_tensor_cores(problem.spec); !reason.empty()) return reason;
  if (m % (kVectorBytes / bytes_of(problem.spec.input)) != 0)
    return concat("needs rows of ", wgrad::swaps(problem.spec) ? "x" : "dy",
                  " that are a multiple of 16 bytes");
  if (std::max(m, n) > most_extent) return concat("takes at most ", most_extent, " columns");
  return {};
}

}  // namespace moiety::tma
