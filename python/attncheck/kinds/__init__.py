"""The kinds of Python backend. Module KIND.py implements targets of the form KIND:FILE.py:NAME.

It defines `load_adapter(target, context) -> Adapter`, which raises LoadError for an unusable
target. `target` is the attribute NAME, or the module if NAME is omitted. It may also define
`find_target` to override loading.find_target, and set `IS_CPU_ONLY` to reject --device.
"""
