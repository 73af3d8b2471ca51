#include "base/files.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/targets.h"
#include "report/json_report.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

std::vector<ListingEntry> parse_catalog(const std::string& catalog) {
  std::vector<ListingEntry> entries;
  for (const std::string& line : split_string(catalog, "\n")) {
    const size_t tab_index = std::min(line.find('\t'), line.size());
    entries.push_back(
        {line.substr(0, tab_index), line.substr(std::min(tab_index + 1, line.size()))});
  }
  return entries;
}

void add_plugins_to_listing(const Options& options, Listing& listing) {
  std::vector<ListingEntry> backends;
  for (const std::string& name : list_bundled_plugins()) {
    BackendDescription description;
    try {
      description = load_description(name, options);
    } catch (const InputError& error) {
      description.unavailable = error.what();
    }
    if (!description.catalog.empty()) {
      listing.emplace_back(name, parse_catalog(description.catalog));
    } else if (description.unavailable.empty()) {
      backends.push_back({name, description.version});
    } else {
      backends.push_back({name, "cannot run here: " + description.unavailable, false});
    }
  }
  listing.emplace(listing.begin(), "backends", std::move(backends));
}

std::vector<ListingEntry> list_properties(TargetType target_type) {
  std::vector<ListingEntry> entries;
  for (const Property* p : get_properties(target_type))
    entries.push_back({p->name, format_string("{}{}", p->claim,
                                              p->tier == Tier::kOnRequest ? " (on request)" : "")});
  return entries;
}

std::vector<ListingEntry> list_fields() {
  std::vector<ListingEntry> entries;
  for (const Field& f : get_fields()) {
    const std::string placeholder =
        f.value_names.empty() ? "N" : "{" + join_strings(f.value_names, ",") + "}";
    entries.push_back(
        {f.name, format_type_erased(f.description, fmt::make_format_args(placeholder))});
  }
  return entries;
}

}  // namespace

int run_list(const Options& options) {
  if (!options.json_path.empty()) require_writable(options.json_path);
  Listing listing = {{"properties", list_properties(TargetType::kKernel)},
                     {"mask_properties", list_properties(TargetType::kMaskBuilder)},
                     {"model_properties", list_properties(TargetType::kModel)},
                     {"fields", list_fields()}};
  add_plugins_to_listing(options, listing);
  const std::vector<std::string> plugins = list_bundled_plugins();
  for (const auto& [heading, items] : listing) {
    const bool is_catalog = std::ranges::count(plugins, heading) > 0;
    print_text(is_catalog ? format_string("{0} (as {0}:NAME)\n", heading) : heading + "\n");
    for (const ListingEntry& item : items)
      print_text(item.description.empty()
                     ? format_string("  {}\n", item.name)
                     : format_string("  {:<24} {}\n", item.name, item.description));
  }
  if (!options.json_path.empty()) write_file(options.json_path, format_json_listing(listing));
  return 0;
}

}  // namespace attncheck
