// What the groups of weights with an act-order have in common. Two things decide how a GPU keeps them, and so
// belong to their layout: whether the groups are even, and whether all rows of an expert share them. No
// shape tells either, so they are read where a layout is first made, as whether there is an act-order is.
#pragma once

#include <span>

#include "src/formats/mover.h"

namespace moiety::formats {

// Layout::block_columns for such groups, of which each expert has one row. It waits for the stream.
i32 size_of_groups(Mover& mover, const StoredArray& groups, i32 experts, i32 count);

// Whether all the parts name each expert's groups alike, in all their rows. It waits for the stream.
bool share_their_groups(Mover& mover, std::span<const Quantized> parts);

// Whether the groups are as even as the layout says.
bool has_groups_as_said(const Quantized& on_host);

// The same values, in the layout that importing and joining them would give. The first release's files tell
// neither of the two things.
Quantized with_groups_examined(const Quantized& on_host, const Context& context);

}  // namespace moiety::formats
