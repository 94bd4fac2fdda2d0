"""Generated code that is the same for every plan: the executor, its threads and Python's entry.

All but `python_entry` is plain C, whose interface `runtime.abi` describes.
"""
