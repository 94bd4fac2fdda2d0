"""What the command line, the cluster and the benchmarks need beside sessions.

This is their way to the frontend and the engine. Each module declares in `__all__` what they may
use, and is imported by itself, since some take long to import. It is no API for other programs.

| Module | Job |
|---|---|
| `arrow_rows` | Rows of a table that Arrow holds. |
| `comparison` | Whether two results agree, element by element. |
| `disk_cache` | The contents of the disk cache. |
| `example` | The built-in model, and its expected results. |
| `inspection` | A description of a model, even one that cannot be loaded. |
| `messages` | Tensors in `.pb` files. |
| `plain` | Arrays in the types that other libraries know. |
| `profiles` | Each kernel's time, and its share of the machine's peak. |
| `samples` | Random inputs. |
| `scoring` | A model over the rows of a table. |
| `sensitivity` | A comparison that allows what rounding the inputs explains. |
| `start_up` | The time and memory of a start in a new process. |
| `timing` | The durations of calls. |
"""
