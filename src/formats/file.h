// Quantized weights as a safetensors file. docs/quantization.md gives the format.
#pragma once

#include <filesystem>

#include "src/formats/quantized.h"

namespace moiety::formats {

// Readers see the old file or the new one, never a part.
void save(const Quantized& weights, const std::filesystem::path& path);

// Onto the host.
Quantized load(const std::filesystem::path& path, const Context& context = {});
// Likewise, from what such a file holds.
Quantized load_bytes(std::string_view content, const Context& context);

}  // namespace moiety::formats
