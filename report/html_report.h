// The HTML report: a self-contained page without scripts.
#pragma once

#include "engine/results.h"

namespace attncheck {

std::string format_html_report(const Report& report);

}  // namespace attncheck
