#include "src/formats/arrange.h"

#include "src/formats/act_order.h"
#include "src/formats/mover.h"

namespace moiety::formats {
namespace {

using ops::describe;

// A GPU packs and unpacks about this much at a time, so that it never holds all the weights in both forms.
constexpr size_t kStagedBytes = size_t{64} << 20;

// A code less its zero point must be exact in bfloat16. Every importer's is; the caller's own arrays may not
// be.
void require_decodable(const Quantized& on_host) {
  const Layout& layout = on_host.layout();
  if (layout.zeros != DType::int16) return;
  const Grid& zeros = on_host.arrays()[kZeros];
  const i32 most = layout.codes == DType::uint8 ? 256 : 128;
  for (const short point : std::span(static_cast<const short*>(zeros.data), bytes_of(layout, zeros) / 2)) {
    if (point < -most || point > most)
      fail(MOIETY_BAD_VALUE, "a zero point is ", point, "; expected ", -most, " to ", most, " on a GPU");
  }
}

// Between the same arrays on the host and on a GPU.
void copy_bytes(const Quantized& to, const Quantized& from, Stream stream) {
  for (size_t part = 0; part < kPlainParts; ++part) {
    const std::span target = to.memory_of(to.arrays()[part]), source = from.memory_of(from.arrays()[part]);
    if (source.empty()) continue;
    if (from.place().is_host()) {
      to.place().backend->write(target.data(), source, stream);
    } else {
      from.place().backend->read(target, source.data(), stream);
    }
  }
}

// Between the host and a GPU, with one layout.
void copy_across(const Quantized& to, const Quantized& from, const Context& context) {
  const bool uploads = from.place().is_host();
  const Quantized& on_gpu = uploads ? to : from;
  if (!on_gpu.form().is_packed()) return copy_bytes(to, from, context.stream);
  if (uploads) require_decodable(from);
  if (uploads && !has_groups_as_said(from)) {
    fail(MOIETY_BAD_VALUE, "the array 'groups' has uneven groups; expected ", from.layout().block_columns,
         " columns in each, as the layout says");
  }

  const i32 experts = on_gpu.layout().experts;
  Layout some = on_gpu.layout();
  some.experts = static_cast<i32>(lesser<size_t>(ceil_div(kStagedBytes, on_gpu.bytes() / experts), experts));
  const Quantized staging(some, on_gpu.place().plain(), context);
  Mover mover(on_gpu.place(), context);
  for (i32 first = 0; first < experts; first += some.experts) {
    const i32 count = lesser(some.experts, experts - first);
    const Quantized staged = staging.view(0, count);
    if (uploads) {
      copy_bytes(staged, from.view(first, count), context.stream);
      mover.fill(to.view(first, count), stored_arrays(staged));
    } else {
      mover.fill(staged, stored_arrays(from.view(first, count)));
      copy_bytes(to.view(first, count), staged, context.stream);
    }
  }
}

void require_room(const Layout& to, const Layout& from) {
  if (to.experts != from.experts || to.n != from.n || to.k != from.k) {
    fail(MOIETY_BAD_VALUE, "the source has shape [", from.experts, ", ", from.n, ", ", from.k,
         "]; expected [", to.experts, ", ", to.n, ", ", to.k, "]");
  }
  const auto require = [](bool fits, const char* what, auto given, auto expected) {
    if (fits) return;
    fail(MOIETY_BAD_VALUE, what, " is ", describe(given), " in the source, but ", describe(expected),
         " here, so values would change; expected the same, or floats to quantize");
  };
  const auto require_same = [&](const char* what, auto given, auto expected) {
    require(given == expected, what, given, expected);
  };
  const auto require_finer = [&](const char* what, i32 Layout::*block, i32 extent) {
    const i32 given = lesser(from.*block, extent), own = lesser(to.*block, extent);
    require(given == 0 || given == extent || given % own == 0, what, given, own);
  };
  require(to.codes == from.codes || to.format == from.format, "the format", from.format, to.format);
  require_same("the codes' dtype", from.codes, to.codes);
  require_same("the scales' dtype", from.scales, to.scales);
  require(from.zeros == DType::none || from.zeros == to.zeros, "the zeros' dtype", from.zeros, to.zeros);
  require_same("whether there is a global scale", from.global_rows > 0, to.global_rows > 0);
  require_same("whether the global scale divides", from.globals_divide, to.globals_divide);
  require(from.group_rows == 0 || to.group_rows > 0, "whether there is an act-order", true, false);
  require_finer("the height of a block", &Layout::block_rows, to.n);
  require_finer("the height under a global scale", &Layout::global_rows, to.n);
  require_finer("the height under an act-order", &Layout::group_rows, to.n);
  if (to.group_rows == 0) return require_finer("the group size", &Layout::block_columns, to.k);
  const i32 groups = from.group_rows > 0 ? from.groups : blocks_in(from.k, from.block_columns);
  require(groups <= to.groups, "the number of groups", groups, to.groups);
  if (groups <= 1 || from.even_columns() % to.even_columns() == 0) return;
  fail(MOIETY_BAD_VALUE, "the source has ",
       from.even_columns() == kUneven ? "uneven groups" : concat("groups of ", from.even_columns()),
       ", but these weights have an act-order with groups of ", to.even_columns(), "; expected the same");
}

}  // namespace

Quantized moved(const Quantized& weights, Place place, const Context& context) {
  const Place from = weights.place();
  if (from.device == place.device) {
    if (weights.form() == form_for(weights.layout(), place.cores)) return weights;
    return Mover(place, context).make(weights.layout(), stored_arrays(weights));
  }
  // The context is that of the GPU that is written.
  if (!from.is_host() && !place.is_host()) return moved(moved(weights, host()), place, context);
  const Quantized result(weights.layout(), place, context);
  copy_across(result, weights, context);
  return result;
}

void copy(const Quantized& to, const Quantized& from, const Context& context) {
  require_room(to.layout(), from.layout());
  const Place place = to.place();
  if (place.device != from.place().device) {
    const bool direct = to.layout() == from.layout() && (place.is_host() || from.place().is_host());
    return direct ? copy_across(to, from, context) : copy(to, moved(from, place, context), context);
  }
  Mover mover(place, context);
  if (!to.overlaps(from)) return mover.fill(to, stored_arrays(from));
  const Quantized aside = mover.make(from.layout(), stored_arrays(from));
  mover.fill(to, stored_arrays(aside));
}

}  // namespace moiety::formats
