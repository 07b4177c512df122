// What every fuzz target needs: its entry point, a way to report a fault, and a file to feed a reader.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "moiety/moiety.h"

namespace moiety::fuzz {

// Each target defines it.
void test_one(std::string_view input);

// Ends the process unless a promise holds.
void require(bool holds, std::string_view promise, std::string_view detail = {});

// A refusal must be one line of text, of a length that a person can read.
void require_readable(std::string_view message);

// Whether a call succeeded. If not, it must have refused its arguments, and not have failed on them.
bool accepted(moiety_status status);

// It belongs to this process, and is removed at its end.
const std::filesystem::path& scratch_folder();
void overwrite(const std::filesystem::path& path, std::string_view bytes);
std::string contents(const std::filesystem::path& path);

}  // namespace moiety::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
