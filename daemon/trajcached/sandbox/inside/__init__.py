"""Code that runs in the sandbox's own processes.

It uses the standard library only, with relative imports, because it is loaded without the rest of TrajCache.
All that the zygote imports is in every checkpoint, so it does without `typing`, which would add a megabyte.
"""
