// A layout as words: in a file's metadata, and as the text that names it to callers.
#pragma once

#include <map>
#include <string>

#include "src/formats/layout.h"

namespace moiety::formats {

using Fields = std::map<std::string, std::string>;

Fields fields_of(const Layout& layout);
// It ignores keys that it does not know. A failure's message follows the name of what holds the fields, and
// has `where` after the key.
Layout layout_from(const Fields& given, const char* where);

// Such as "BF16": a dtype in a safetensors header.
std::string_view stored_name(DType type);

std::string text_of(const KeptLayout& kept);
KeptLayout parse_layout(std::string_view text);

}  // namespace moiety::formats
