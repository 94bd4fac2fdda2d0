"""Scores the rows of a Ray dataset. Each worker loads the model once."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray.data

from onnxjit import InferenceSession, SessionOptions
from onnxjit.tools.arrow_rows import ArrowBatch, import_arrow, to_record_batch
from onnxjit.tools.scoring import Scorer

PathLike = str | os.PathLike[str]


def score(
    dataset: ray.data.Dataset,
    model: PathLike,
    *,
    keep: Sequence[str],
    columns: Sequence[str] = (),
    fetch: Sequence[str] = (),
    allow_missing: bool = False,
    workers: int | None = None,
    batch_size: int = 4096,
    options: SessionOptions | None = None,
) -> ray.data.Dataset:
    """Return a lazy dataset with one row of results for each row of `dataset`.

    Each input of `model` takes the column of its name. Failing that, a model's only input takes
    `columns` in order, or else all that are not kept. `keep` names the columns to copy to the
    result; rows change their order, so it should name a key. `fetch` names the outputs or
    intermediate tensors to return, by default every output. An empty cell is an error, unless
    `allow_missing` makes it NaN for an input of floats.

    `workers` processes each load the model once, and run `batch_size` rows at a time. Without
    `workers`, the pool grows with the cluster. Each reserves `options.intra_op_num_threads` cores,
    or one.
    """
    for name, names in {"keep": keep, "columns": columns, "fetch": fetch}.items():
        if isinstance(names, str):
            raise TypeError(f"{name} takes a list of names, such as [{names!r}]")
    options = (options or SessionOptions()).snapshot()
    options.intra_op_num_threads = options.intra_op_num_threads or 1
    options.extra_outputs = fetch
    choices = {"chosen": columns, "kept": keep, "fetched": fetch}
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(_absolute(model), options, choices, allow_missing),
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=options.intra_op_num_threads,
        udf_modifying_row_count=False,
    )


def score_parquet(source: PathLike, model: PathLike, destination: PathLike, **choices: Any) -> None:
    """Score a Parquet file or folder into a new folder. `choices` are the keywords of `score`.

    The folder must not exist, since writing beside an earlier result would double its rows. It is
    complete only once this returns.
    """
    scored = score(ray.data.read_parquet(_absolute(source)), model, **choices)
    scored.write_parquet(_absolute(destination), mode=ray.data.SaveMode.ERROR)


def _absolute(path: PathLike) -> str:
    """Workers need not share our working directory."""
    return text if "://" in (text := os.fspath(path)) else os.path.abspath(text)


class _Worker:
    """It keeps nothing between batches, so Ray can give a dead worker's batch to another."""

    def __init__(
        self, model: str, options: SessionOptions, choices: Mapping[str, Any], allow_missing: bool
    ) -> None:
        self._session = InferenceSession(model, options)
        self._choices, self._allow_missing = choices, allow_missing

    def __call__(self, table: Any) -> Any:
        scorer = Scorer(self._session, table.column_names, **self._choices)
        batches = filter(len, table.combine_chunks().to_batches(scorer.fixed_batch_size))
        results = (scorer.score(ArrowBatch(batch, self._allow_missing)) for batch in batches)
        return import_arrow().Table.from_batches(map(to_record_batch, results))
