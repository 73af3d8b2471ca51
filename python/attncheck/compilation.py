"""Keeps torch.compile from falling back to eager code, and measures the time spent compiling.

No compiler is imported here. Each is configured when the user's code first imports it.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# PyTorch 2.7 renamed *cache_size_limit to *recompile_limit.
RECOMPILE_LIMITS = (
    "cache_size_limit",
    "accumulated_cache_size_limit",
    "recompile_limit",
    "accumulated_recompile_limit",
)
UNLIMITED = 2**30
# Bounds the cache, since every call evaluates the guards of each cached graph.
COMPILATIONS_BEFORE_RESET = 1000


class ImportObserver(importlib.abc.MetaPathFinder):
    """Runs `callbacks[name]` on the module of that name, right after its first import."""

    def __init__(self, callbacks: dict[str, Callable[[Any], None]]) -> None:
        self._callbacks = callbacks
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._callbacks or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute_module = spec.loader.exec_module

            def execute_module_with_callback(module: ModuleType) -> None:
                execute_module(module)
                if module.__name__ == name:  # The loader may be shared with other modules.
                    self._callbacks[name](module)

            spec.loader.exec_module = execute_module_with_callback  # type: ignore[method-assign]
        return spec


class CompilationMonitor:
    def __init__(self) -> None:
        self._dynamo: Any = None
        self._suppresses_errors = False  # the user's original config.suppress_errors
        self._eager_scope: contextlib.ExitStack | None = None
        self._has_hooks = False
        self._compilation_count = 0
        self._start_time = 0.0
        self._seconds = 0.0  # Triton and JAX compile time in the current call

    def install_hooks(self) -> None:
        if self._has_hooks:
            return
        self._has_hooks = True
        callbacks = {
            "torch._dynamo": self._configure_dynamo,
            "triton.compiler": self._observe_triton,
            "jax.monitoring": self._observe_jax,
        }
        sys.meta_path.insert(0, ImportObserver(callbacks))
        for name in callbacks.keys() & sys.modules.keys():
            callbacks[name](sys.modules[name])

    def _configure_dynamo(self, dynamo: Any) -> None:
        self._dynamo = dynamo
        # torch.compile(recompile_limit=N) and config.patch() override the global limits.
        if hasattr(dynamo.convert_frame, "exceeds_recompile_limit"):
            dynamo.convert_frame.exceeds_recompile_limit = lambda *_, **__: (False, "")
        self._disable_fallbacks()
        self._force_eager_execution()

    @contextlib.contextmanager
    def suspend_compilation(self) -> Iterator[None]:
        """Forces eager execution, since each probe would otherwise compile a graph."""
        try:
            with contextlib.ExitStack() as self._eager_scope:
                self._force_eager_execution()
                yield
        finally:
            self._eager_scope = None
            self._reset_caches()  # PyTorch < 2.6 has no set_stance, so probes compile.

    def disable_compilation(self) -> None:
        """Forces eager execution for the rest of the process, which only shrinks a failure."""
        self._eager_scope = contextlib.ExitStack()
        self._force_eager_execution()

    def _force_eager_execution(self) -> None:
        if self._eager_scope is not None and hasattr(self._dynamo, "set_stance"):
            self._eager_scope.enter_context(self._dynamo.set_stance("force_eager"))

    def _disable_fallbacks(self) -> None:
        config = self._dynamo.config
        for name in RECOMPILE_LIMITS:
            if getattr(config, name, UNLIMITED) != UNLIMITED:
                setattr(config, name, UNLIMITED)
        if config.suppress_errors:
            self._suppresses_errors, config.suppress_errors = True, False

    def _observe_triton(self, compiler: Any) -> None:
        compile_kernel = getattr(compiler, "compile", None)
        if compile_kernel is None:
            return

        @functools.wraps(compile_kernel)
        def compile_with_timer(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            try:
                return compile_kernel(*args, **kwargs)
            finally:
                self._seconds += time.perf_counter() - start_time

        compiler.compile = compile_with_timer

    def _observe_jax(self, monitoring: Any) -> None:
        def add_duration(event: str, seconds: float, **_: Any) -> None:
            # Trace events nest, so they would be counted more than once.
            if event.startswith("/jax/core/compile/") and "trace" not in event:
                self._seconds += seconds

        if hasattr(monitoring, "register_event_duration_secs_listener"):
            monitoring.register_event_duration_secs_listener(add_duration)

    def _count_compilations(self) -> int:
        metrics = getattr(self._dynamo.utils, "compilation_time_metrics", {})
        # The key is "_compile", "_compile.<locals>.compile_inner" or "_compile.compile_inner".
        # A backward graph is compiled at its first run, under a key that ends in "bw_compiler".
        return sum(
            len(times)
            for key, times in metrics.items()
            if key.startswith("_compile") or key.endswith("bw_compiler")
        )

    def _reset_caches(self) -> None:
        """Discards compiled graphs, and dynamo's record of frames that failed to compile."""
        if self._dynamo and self._count_compilations():
            self._dynamo.reset()
            self._dynamo.utils.compilation_time_metrics.clear()
        self._compilation_count = 0

    def begin_call(self) -> None:
        self._seconds = 0.0
        if self._dynamo:
            if self._compilation_count >= COMPILATIONS_BEFORE_RESET:
                self._reset_caches()
            self._disable_fallbacks()  # The user's code may have changed the configuration.
        self._start_time = time.perf_counter()

    def end_call(self) -> float:
        """Returns the seconds that the call spent compiling."""
        if self._dynamo and (count := self._count_compilations()) != self._compilation_count:
            self._compilation_count = count
            # Backends finish compiling on a graph's first run, which dynamo's timers leave out.
            return time.perf_counter() - self._start_time
        return self._seconds

    def is_suppressed_error(self, error: BaseException) -> bool:
        """Returns whether the user's configuration would have run eager code after `error`."""
        return self._suppresses_errors and isinstance(error, self._dynamo.exc.TorchDynamoException)


monitor = CompilationMonitor()
