#include "cli/options.h"

#include <CLI/CLI.hpp>
#include <random>

#include "base/strings.h"
#include "cli/contract_file.h"
#include "cli/python_target.h"
#include "engine/results.h"
#include "properties/property.h"
#include "spec/conventions.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

using ArgumentList = std::vector<std::string>;

std::string format_dtype_names() {
  ArgumentList names;
  for (const DtypeInfo& dtype : kFloatDtypes.first(kFloatDtypes.size() - 1))
    names.emplace_back(dtype.name);
  return format_string("{} or {}", join_strings(names, ", "), kFloatDtypes.back().name);
}

uint64_t parse_seed(const std::string& argument) {
  if (argument == "random") return std::random_device{}();
  if (const auto seed = parse_integer<uint64_t>(argument)) return *seed;
  throw InputError(format_string("expected a whole number or 'random', not '{}'", argument));
}

Shard parse_shard(const std::string& argument) {
  const size_t slash_index = argument.find('/');
  const int64_t index = parse_integer<int64_t>(argument.substr(0, slash_index)).value_or(-1);
  const int64_t count = slash_index == std::string::npos
                            ? 0
                            : parse_integer<int64_t>(argument.substr(slash_index + 1)).value_or(0);
  if (count < 1 || index < 0 || index > count)
    throw InputError(format_string("expected I/N with I from 1 to N, not '{}'", argument));
  // Job arrays often count from 0.
  return {index == 0 ? count : index, count};
}

// Adds an option that calls `handle_value` per occurrence. Errors are prefixed with `name`.
void add_repeatable_option(CLI::App& command, const std::string& name,
                           const std::string& value_name, const std::string& help,
                           const std::function<void(const std::string&)>& handle_value) {
  const auto handle_values = [name, handle_value](const ArgumentList& arguments) {
    try {
      for (const std::string& argument : arguments) handle_value(argument);
    } catch (const InputError& error) {
      throw InputError(format_string("{}: {}", name, error.what()));
    }
  };
  command.add_option_function<ArgumentList>(name, handle_values, help)
      ->type_name(value_name)
      ->allow_extra_args(false);
}

template <class Number>
void add_positive_option(CLI::App& command, const std::string& name, const std::string& value_name,
                         const std::string& help, Number& destination, double max_value) {
  add_repeatable_option(
      command, name, value_name, help, [&destination, max_value](const std::string& argument) {
        const double value = parse_number(argument).value_or(0);
        if (value <= 0 || value > max_value || static_cast<Number>(value) != value) {
          throw InputError(format_string("expected a {}number above 0 and up to {}, not '{}'",
                                         std::is_integral_v<Number> ? "whole " : "", max_value,
                                         argument));
        }
        destination = static_cast<Number>(value);
      });
}

CLI::App& add_command(CLI::App& app, Options& o, const char* name, const char* help,
                      int (*run_command)(const Options&)) {
  return *app.add_subcommand(name, help)->callback([&o, run_command] { o.command = run_command; });
}

// Adds the options that control how a backend is run and evaluated.
void add_backend_options(CLI::App& command, Options& o) {
  add_repeatable_option(command, "--declare", "KEY=VALUE",
                        "A convention of the backend, such as empty_rows=nan",
                        [&o](const std::string& argument) {
                          parse_declarations(argument);
                          o.run.declare.push_back(argument);
                        });
  command
      .add_option("--expect", o.run.expect, "The mask that a builder should make, such as decoder")
      ->type_name("MASK");
  add_positive_option(command, "--timeout", "S", "Seconds after which a small call has hung",
                      o.timeout, 1e6);
  command
      .add_option("--python", o.python, "The interpreter for Python backends (default: python3)")
      ->type_name("PATH");
  add_positive_option(
      command, "--shapes", "N",
      "For a kernel that compiles for each shape: keep to N shapes, and wait longer", o.run.shapes,
      1e4);
  add_repeatable_option(
      command, "--device", "NAME", "Where a Python backend's tensors are: cpu, cuda or cuda:N",
      [&o](const std::string& argument) {
        const bool has_device_index =
            argument.starts_with("cuda:") && parse_integer<uint8_t>(argument.substr(5));
        if (argument != "cpu" && argument != "cuda" && !has_device_index)
          throw InputError(format_string("expected cpu, cuda or cuda:N, not '{}'", argument));
        o.device = argument;
      });
  command.add_flag("--sanitize", o.sanitize, "Run its instrumented copy, under ASan and UBSan");
  command
      .add_option("--known", o.known_path, "A ledger of known faults, in place of the bundled one")
      ->type_name("FILE");
}

void add_contract_option(CLI::App& command, Options& o) {
  command
      .add_option("--contract", o.contract_path, "Check against this contract, and infer nothing")
      ->type_name("FILE");
}

// Adds the options that control case generation.
void add_search_options(CLI::App& command, Options& o) {
  add_repeatable_option(command, "--seed", "N", "A number, or 'random' (default: 1)",
                        [&o](const std::string& argument) { o.run.seed = parse_seed(argument); });
  add_positive_option(command, "--time", "S", "Seconds to spend on each backend", o.run.time, 1e8);
  add_repeatable_option(command, "--property", "NAME", "Check only this property; may be repeated",
                        [&o](const std::string& argument) {
                          if (split_string(argument, ", ").empty())
                            throw InputError("expected the name of a property");
                          for (const std::string& name : split_string(argument, ", "))
                            o.run.properties.emplace_back(get_property(name).name);
                        });
  add_repeatable_option(command, "--where", "CONSTRAINT",
                        "Only such cases: 'dtype=bf16 head_dim=64,128'",
                        [&o](const std::string& argument) { o.run.where += Constraint(argument); });
  command.add_flag_callback(
      "--forward-only", [&o] { o.run.where += Constraint(kForwardMode); },
      "Check neither the backward pass nor dropout");
  add_positive_option(command, "--jobs", "N", "Worker processes (default: one for each processor)",
                      o.run.jobs, 1024);
  command.add_flag("--fail-fast", o.run.fail_fast, "Stop at the first new failure");
}

void add_format_options(CLI::App& command, Options& o) {
  command.add_option("--json", o.json_path, "Write the report as JSON")->type_name("FILE");
  command.add_option("--junit", o.junit_path, "Write the report as JUnit XML")->type_name("FILE");
  command.add_option("--html", o.html_path, "Write the report as one HTML page")->type_name("FILE");
  command.add_flag("--print-test", o.print_test, "Print each fault as a GoogleTest test");
}

void add_report_options(CLI::App& command, Options& o) {
  add_format_options(command, o);
  command
      .add_option("--tensors", o.tensor_directory,
                  "Save the calls of each fault as safetensors files")
      ->type_name("DIR");
}

void add_sequence_options(CLI::App& command, const std::string& option_prefix,
                          const std::string& help_prefix, SequenceOptions& o) {
  // With a vector option, CLI11 would parse [1, 2, 0] as three separate values.
  command
      .add_option_function<std::string>(
          option_prefix + "ids", [&o](const std::string& list) { o.ids.push_back(list); },
          help_prefix + "token ids, such as '1 2 3 0'; repeat for a batch")
      ->type_name("LIST")
      ->trigger_on_parse();
  command
      .add_option(option_prefix + "lengths", o.lengths, help_prefix + "real lengths, such as 3,5")
      ->type_name("LIST");
  add_positive_option(command, option_prefix + "length", "N", help_prefix + "length, pads included",
                      o.length, 1 << 16);
}

void add_mask_options(CLI::App& command, MaskRequest& o) {
  const auto add_typed_option = [&](const char* name, auto& destination, const char* value_name,
                                    const std::string& help) {
    return command.add_option(name, destination, help)->type_name(value_name);
  };
  const CLI::Validator count_validator = CLI::Range(0, 1 << 16).description("");
  add_typed_option("MASK", o.preset_or_token, "",
                   "encoder, decoder, cross, window, prefix-lm, past, or a token")
      ->required();
  add_sequence_options(command, "--", "The ", o.target);
  add_sequence_options(command, "--source-", "For cross, the source's ", o.source);
  add_typed_option("--pad-id", o.pad_id, "N", "The id of a pad (default: 0)");
  add_typed_option("--past", o.past, "N", "Tokens already in the cache")->check(count_validator);
  add_typed_option("--prefix", o.prefix, "N", "For prefix-lm, the tokens that all queries see")
      ->check(count_validator);
  add_typed_option("--window", o.window, "N", "How far a query sees on each side, or LEFT,RIGHT");
  command.add_flag("--query-pads", o.query_pads, "Pad queries see nothing");
  add_typed_option("--spelling", o.encoding, "NAME",
                   "numbers, rows, bool, blocked, additive, fill, lowest or flags");
  add_typed_option("--dtype", o.dtype, "NAME", "Of an additive mask: " + format_dtype_names());
  command.add_flag("--scores", o.scores, "Also show seeded scores, and the weights after the mask");
  add_typed_option("--seed", o.seed, "N", "Of Q and K, for --scores");
  add_typed_option("--corner", o.corner, "Q,K", "The first query and key to show of a large mask");
  add_typed_option("--svg", o.svg_path, "FILE", "Write heat maps as SVG");
}

void add_commands(CLI::App& app, Options& o) {
  CLI::App& check = add_command(app, o, "check", "Check backends against the spec", run_check);
  check.add_option(
      "BACKEND", o.backends,
      "FILE.py:NAME, MODULE:NAME, either after a kind such as sdpa:, a plugin's path, a "
      "bundled name or faulty:NAME (default: all bundled ones)");
  add_positive_option(check, "--cases", "N", "Cases for each property", o.run.cases, 1e12);
  add_repeatable_option(check, "--shard", "I/N", "Run one of N equal shares of the cases",
                        [&o](const std::string& argument) { o.run.shard = parse_shard(argument); });
  add_search_options(check, o);
  add_backend_options(check, o);
  add_contract_option(check, o);
  add_report_options(check, o);
  check
      .add_option("--write-known", o.write_known_path,
                  "Add each fault to a ledger, until the run passes")
      ->type_name("FILE");
  check
      .add_flag("--no-shrink", o.run.skips_minimization,
                "Report each backend's first failing case as generated, and go on to the next")
      ->excludes("--write-known");

  CLI::App& init =
      add_command(app, o, "init", "Write a kernel's contract and conventions to a file", run_init);
  init.add_option("BACKEND", o.backends, "As for check")
      ->required()
      ->expected(1)
      ->allow_extra_args(false);
  init.add_option("-o,--output", o.init_output_path, "The file to create (default: attncheck.toml)")
      ->type_name("FILE");
  add_positive_option(init, "--cases", "N", "Cases for each property", o.run.cases, 1e12);
  add_search_options(init, o);
  add_backend_options(init, o);

  CLI::App& replay =
      add_command(app, o, "replay",
                  "Run the case of a token again, or judge and shrink saved tensors", run_replay);
  replay
      .add_option_function<std::string>(
          "BACKEND", [&o](const std::string& name) { o.backends = {name}; }, "As for check")
      ->required();
  replay
      .add_option(
          "TOKEN_OR_FILE", o.token,
          "A token from a failure's report, or a .safetensors, .npz or .pt file with q, k and v")
      ->required();
  add_repeatable_option(
      replay, "--set", "NAME=VALUE",
      "For a file: an argument that it lacks, such as causal=1 or layout=blhd, or a tensor's name, "
      "such as q=xq",
      [&o](const std::string& argument) {
        const size_t separator = argument.find('=');
        if (separator == std::string::npos)
          throw InputError(format_string("expected NAME=VALUE, not '{}'", argument));
        o.saved_call_overrides[to_lowercase(argument.substr(0, separator))] =
            argument.substr(separator + 1);
      });
  replay
      .add_option("-o,--output", o.reproducer_prefix,
                  "For a file: the name of the shrunk call and its script, without a suffix "
                  "(default: FILE's name with -small)")
      ->type_name("PREFIX");
  add_backend_options(replay, o);
  add_contract_option(replay, o);
  add_report_options(replay, o);

  add_mask_options(add_command(app, o, "mask", "Draw a mask", run_mask), o.mask);

  CLI::App& fuzz = add_command(app, o, "fuzz", "Search for failures with libFuzzer", run_fuzz);
  fuzz.add_option("BACKEND", o.backends, "As for check")
      ->required()
      ->expected(1)
      ->allow_extra_args(false);
  add_positive_option(fuzz, "--cases", "N",
                      "Stop after about this many cases (default: after 60 s)", o.run.cases, 1e12);
  fuzz.add_option("--corpus", o.corpus_directory,
                  "Where cases and findings persist (default: " + o.corpus_directory + ")")
      ->type_name("DIR");
  fuzz.add_flag("--minimize", o.minimize, "Drop the corpus's cases that add no coverage");
  add_search_options(fuzz, o);
  add_backend_options(fuzz, o);
  add_contract_option(fuzz, o);
  add_report_options(fuzz, o);

  CLI::App& merge = add_command(app, o, "merge", "Join the reports of a run's shards", run_merge);
  merge.add_option("REPORT", o.report_paths, "What each shard wrote with --json")->required();
  add_format_options(merge, o);

  CLI::App& list =
      add_command(app, o, "list", "List backends, properties, faulty kernels and fields", run_list);
  list.add_option("--json", o.json_path, "Write the lists as JSON")->type_name("FILE");
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
  Options options{.program = argv[0]};
  CLI::App app("Checks attention kernels against a spec, on generated batches.", "attncheck");
  app.set_version_flag("--version", "attncheck " + get_release());
  app.require_subcommand(0, 1);
  add_commands(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw InputError(format_string("{}; see --help", error.what()));
    app.exit(error);
    return std::nullopt;
  }
  if (!options.command) throw InputError("name a command, such as 'check'; see --help");
  if (!options.contract_path.empty()) {
    const ContractFile file = load_contract(options.contract_path);
    options.run.contract = file.contract;
    if (options.backends.empty() && file.target.empty())
      throw InputError(format_string("{} has no `target`, so name one", options.contract_path));
    if (options.backends.empty()) options.backends = {file.target};
  }
  options.python_fork_server = make_python_fork_server(options);
  options.stops_at_failing_backend = options.run.fail_fast;
  options.run.fail_fast = options.run.fail_fast || options.run.skips_minimization;
  options.run.is_replay = !options.token.empty();
  options.run.skips_unavailable = options.backends.empty();
  options.run.rejects_unused_options = options.backends.size() == 1;
  // A ledger entry must describe a failure under the user's own declarations.
  options.run.assumes_conventions = !options.run.fail_fast && options.write_known_path.empty();
  options.run.finds_tile_conditions = !options.write_known_path.empty();
  return options;
}

}  // namespace attncheck
