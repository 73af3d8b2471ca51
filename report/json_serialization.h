// Converts a Report to and from JSON. docs/ci.md describes the format.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "engine/results.h"

namespace attncheck {

inline constexpr int kReportFormat = 1;

void to_json(nlohmann::json& object, const Report& report);
void from_json(const nlohmann::json& object, Report& report);

}  // namespace attncheck
