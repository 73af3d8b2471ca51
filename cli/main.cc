#include <exception>

#include "base/cancellation.h"
#include "base/interrupt.h"
#include "cli/console.h"
#include "cli/options.h"

int main(int argc, char** argv) {
  try {
    const std::optional<attncheck::Options> options = attncheck::parse_options(argc, argv);
    if (!options) return 0;
    attncheck::install_signal_handlers();
    const attncheck::CancellationScope scope(attncheck::throw_if_interrupted);
    return options->command(*options);
  } catch (const attncheck::Interrupted&) {
    return 128 + attncheck::get_interrupt_signal();
  } catch (const std::exception& error) {
    attncheck::print_error(error.what());
    return 2;
  }
}
