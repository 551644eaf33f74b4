"""The tools that steps call, made from `trajcache.annotations`.

`reading` checks a file's definitions and `shipped` has the built-in ones. `toolbox` turns an action into the
program that runs it, with `arguments` for its values and `volatile` for what two runs may differ in.
`shell_words` reads shell text for `nondeterminism`, which spots clocks and chance, and for `plain_text`, which
allows the `readers`.
"""

from trajcache.tools.toolbox import Invocation, Toolbox

__all__ = ["Invocation", "Toolbox"]
