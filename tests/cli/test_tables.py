"""`onnxjit run` on CSV and Parquet."""

import csv
import io
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pyarrow as arrow
import pytest
from pyarrow import parquet

from tests.support import parse


def weighing(batch="n"):
    text = f"g (float[{batch}, 2] x) => (y) {{ y = MatMul(x, w) }}"
    return parse(text, w=np.float32([[1], [10]]))


def copying(element="float"):
    return parse(f"g ({element}[n, m] x) => (y) {{ y = Identity(x) }}")


def score(command, content, *words, model=None):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return command("run", model or weighing(), "-i", "t.csv", *words)


def rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize(
    "content, words",
    [
        ("a,b\n1.5,2\n3,4", []),
        ("\ufeffa,b\r\n1.5,2\r\n3,4\r\n", ["--columns", "a,b"]),
        ("a,b\r1.5,2\r3,4\r", []),
        ("a;b\r\n1,5;2\r\n3;4\r\n", []),
        ("a;b\n1.5;2\n3;4\n", []),
        ("sep=|\na,c|b\n1.5|2\n3|4\n", []),
        ('"a;\nc",b\n1.5,2\n3,4\n', []),
        ("a\tb\r\n1.5\t2\r\n3\t4\r\n".encode("utf-16"), []),
        ("é,b\n1.5,2\n3,4\n".encode("cp1252"), ["--encoding", "cp1252"]),
        ('a,b\n"1,5",2\n3,4\n', ["--decimal", ","]),
        ("\n a , b ,,\n 1.5 ,2E+00,,\n,,,\n\n3,4,,\n,,,\n", ["--columns", "a,b"]),
        ("b,note,a\n2,x,1.5\n4,y,3\n", ["--columns", "a,b"]),
        ("1.5,2\n3,4\n", ["--no-header"]),
        ("A,B\n1.5,2\n  \n3,4\n", ["--columns", "a,b"]),
        ('a, b\n1.5, "2"\n3, 4\n', []),
        ("Sales; 2024\n\na,b\n1.5,2\n3,4\n", ["--skip-rows", "1"]),
        ("a;b\n\N{MINUS SIGN}8,5;3\n3;4\n", []),
        ("1.5,2,,\n,,,\n3,4,,\n", ["--no-header"]),
        ("a,2024\n1.5,2\n3,4\n", ["--columns", "a,2024"]),
        ("a,,b\n1.5,,2\n3,,4\n", []),
        ("0,1\n1.5,2\n3,4\n", ["--header", "--batch-size", "1"]),
    ],
)
def test_tables_as_spreadsheets_save_them(command, content, words):
    status, out, err = score(command, content, *words)
    assert (status, rows(out), err) == (0, [["y"], ["21.5"], ["43.0"]], "")


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("1,2\n3,4\n", "--no-header"),
        ("a,a\n1,2\n", '2 columns named "a"'),
        ("id,a,b\n1,2,3\n", "each row gives 3 values"),
        ("a,b\n1,2\n3\n", "row 3: it has 1 cells"),
        ("Report\na,b\n1,2\n", "a title above"),
        ("a,b\n1,2\n3,\n", 'row 3, column "b": the cell is empty'),
        ("a,b\n1,1e39\n", 'column "b": 1e+39 is too large for float32'),
        ("a,b\n1,1e999\n", "row 2, column \"b\": '1e999' is too large"),
        ('a,b\n1,"2\n3"\n', "is not a number"),
        ("a,b\n1,2-3\n", "is not a number"),
        ("a,b\n1,#N/A\n", "'#N/A' is not a number"),
        ("a,b\n1,12%\n", "'12%' is not a number"),
        ('a,b\n1,"1,234"\n', "thousands separators"),
        ("a;b\n1,5;1.234\n", "thousands separators"),
        ('a,b\n1,"2\n', "bad quoting"),
        ("é,b\n1,2\n".encode("cp1252"), "--encoding"),
        ("a,b\n1,2\n".encode("utf-16-le"), "null bytes"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_bad_table_is_explained_and_leaves_no_file(command, content, message):
    status, _, err = score(command, content, "-o", "out.csv", "--batch-size", "1")
    assert status == 1
    assert message in err
    assert sorted(os.listdir()) == ["model.onnx", "t.csv"]


def test_missing_numbers_and_fixed_batches(command):
    out = score(command, "a,b\n1,2\n3,\n5,6\n", "--allow-missing", model=weighing(2)).out
    assert rows(out) == [["y"], ["21.0"], ["nan"], ["65.0"]]


@pytest.mark.parametrize(
    "first",
    ["1,", ",2", "nan,2", "True,False", "NA,NA", "1,1", "-inf,?", "\N{MINUS SIGN}1,#N/A", "12%,a"],
)
@pytest.mark.parametrize("words", [[], ["--allow-missing"], ["--columns", "1"]])
def test_a_first_row_of_data_is_not_taken_for_names(command, first, words):
    status, out, err = score(command, f"{first}\n3,4\n", *words, model=copying())
    assert (status, out) == (1, "")
    assert "--no-header" in err


def test_a_first_line_of_text_is_not_taken_for_a_name(command):
    model = copying("string")
    assert "--no-header" in score(command, "good\nbad\n", model=model).err
    assert score(command, "good\nbad\n", "--no-header", model=model).out == "y\r\ngood\r\nbad\r\n"
    for content, words in [("x", []), ("text", ["--header"]), ("text", ["--columns", "text"])]:
        assert score(command, f"{content}\nbad\n", *words, model=model).out == "y\r\nbad\r\n"


@pytest.mark.parametrize(
    "content, words, expected",
    [
        ("a,b\n1,2\n,\n\n3,4\n , \n", [], "1 2, nan nan, 3 4, nan nan"),
        (",,\na,b,\n,,\n1,2,\n", [], "nan nan, 1 2"),
        (",a,b\n0,,\n", [], "nan nan"),
        ("1,\n3,4\n", ["--no-header"], "1 nan, 3 4"),
        ("1,\n", ["--no-header"], "1 nan"),
        (",\n3,4\n", ["--no-header"], "nan nan, 3 4"),
        ("nan,True\n3,4\n", ["--no-header"], "nan 1, 3 4"),
        ('a\n\n1\n""\n\n2\n\n', [], "nan, 1, nan, nan, 2"),
        ("title\n\n1\n", ["--no-header", "--skip-rows", "1"], "nan, 1"),
    ],
)
def test_every_row_with_missing_values_is_scored(command, content, words, expected):
    out = score(command, content, "--allow-missing", *words, model=copying()).out
    assert ", ".join(map(" ".join, rows(out)[1:])).replace(".0", "") == expected


def test_padding_without_names_is_told_from_a_sparse_column(command):
    out = score(command, "1,2,,\n3,4,note,\n", "--no-header", "--keep", "3").out
    assert rows(out) == [["3", "y"], ["", "21.0"], ["note", "43.0"]]


@pytest.mark.parametrize(
    "path, save",
    [
        ("t.csv", lambda frame: frame.to_csv("t.csv")),
        ("t.csv", lambda frame: frame.set_index([[5, 6], [7, 8]]).to_csv("t.csv")),
        ("t.csv", lambda frame: pandas.read_csv(io.StringIO(frame.to_csv())).to_csv("t.csv")),
        ("t.parquet", lambda frame: frame.to_parquet("t.parquet", index=True)),
        ("t.parquet", lambda frame: frame.rename_axis("id").to_parquet("t.parquet", index=True)),
    ],
)
def test_the_index_of_pandas_is_no_feature(command, path, save):
    frame = pandas.DataFrame({"a": [1.5, 3], "b": [2, 4]}, index=[9, 2])
    save(frame)
    assert rows(command("run", weighing(), "-i", path).out) == [["y"], ["21.5"], ["43.0"]]
    save(frame[["a"]])
    status, _, err = command("run", weighing(), "-i", path)
    assert status == 1
    assert "each row gives 1 values" in err
    assert "index are left out" in err


def test_an_index_can_be_kept_or_chosen(command):
    assert rows(score(command, ",a,b\n7,1,2\n", "--keep", "").out) == [["", "y"], ["7", "21.0"]]
    assert rows(score(command, ",a\n7,1\n", "--columns", ",a").out) == [["y"], ["17.0"]]


@pytest.mark.parametrize(
    "content, words, expected",
    [
        ("a;b\n1.234;2\n3;4\n", [], "may be a fraction or 1234"),
        ("a\tb\n2\t-12.000\n", [], "may be a fraction or -12000"),
        ("a\tb\n1,234\t2\n", [], "may be a fraction or 1234"),
        ("a;b\n1.234;1,234\n", [], "may be a fraction or 1234"),
        ("a;v\n1.234;2.1\n", ["--columns", "a"], "may be a fraction or 1234"),
        ("0.5;b\n1.234;2\n", ["--header"], "may be a fraction or 1234"),
        ("a;b\n1.234;2\n3;4,5\n", [], 'the decimal mark is ","'),
        ("a;b\n1,234;2\n3;4.5\n", [], 'the decimal mark is "."'),
        ("a;b\n1.234;2\n", ["--decimal", ","], 'the decimal mark is ","'),
        ("a;b\n1.234;2\n", ["--decimal", "."], 1.234),
        ("a;b\n1.234;2\n\n3;0.125\n", [], 1.234),
        ("a;b\n1,234;2\n", [], 1.234),
        ("a\tb\n1,234\t2\n3\t4,5\n", [], 1.234),
        ("a,b\n1.234,2\n", [], 1.234),
        ("a\n1,234\n", ["--decimal", ","], 1.234),
    ],
)
def test_a_mark_that_may_separate_thousands(command, content, words, expected):
    status, out, err = score(command, content, "--batch-size", "1", *words, model=copying())
    if isinstance(expected, str):
        assert (status, out) == (1, "")
        assert expected in err
    else:
        assert (status, float(rows(out)[1][0])) == (0, expected)


@pytest.mark.parametrize("cell", ["1.000", "1,000"])
def test_a_thousand_is_not_read_as_the_integer_one(command, cell):
    assert "fraction or 1000" in score(command, f"a;b\n{cell};2\n", model=copying("int64")).err


@pytest.mark.parametrize(
    "element, cells, expected",
    [
        ("bool", ["false", "True"], ["False", "True"]),
        ("bool", arrow.array([0, 1]).dictionary_encode(), ["False", "True"]),
        ("bool", [0.0, 1.0], ["False", "True"]),
        ("bool", [False, True], ["False", "True"]),
        ("bool", ["no"], None),
        ("bool", [2], None),
        ("bool", [0.5], None),
        ("bool", [np.nan], None),
        ("int4", [-8, 7], ["-8", "7"]),
        ("int4", [8], None),
        ("int4", [1.5], None),
    ],
)
def test_parquet_values_are_converted_exactly_or_refused(command, element, cells, expected):
    parquet.write_table(arrow.table({"a": cells}), "t.parquet")
    status, out, err = command("run", copying(element), "-i", "t.parquet")
    assert (status, out.split()[1:]) == ((0, expected) if expected else (1, []))
    assert expected or 'column "a"' in err


def test_inputs_take_columns_by_name(command):
    model = parse("g (int64[n] i, bool[n, 1] b) => (j, c) { j = Neg(i)  c = Not(b) }")
    out = score(command, f"b,i\nTRUE,{2**53 + 1}\n0,2.0\n", "--json", model=model).out
    assert out == f'{{"j": {-(2**53) - 1}, "c": false}}\n{{"j": -2, "c": true}}\n'
    for cell, message in [("1.5", "not a value of int64"), ("1.23E+15", "lost digits")]:
        assert message in score(command, f"b,i\n1,{cell}\n", model=model).err


def test_text_never_becomes_a_formula(command):
    model = parse("g (string[n] s) => (t) { t = Identity(s) }")
    cells = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\tx"]
    content = "s,=id\n" + "".join(f"{cell},{cell}\n" for cell in [*cells, "-5", "007"])
    assert rows(score(command, content, "--keep", "=id", model=model).out) == [
        ["'=id", "t"],
        *([f"'{cell}"] * 2 for cell in cells),
        ["-5", "-5"],
        ["007", "007"],
    ]


def test_stdout_is_utf8_in_any_locale(command, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", output)
    assert score(command, "id, a, b\nZürich, 1, 2\n", "--keep", "id").status == 0
    assert output.buffer.getvalue().decode() == "id,y\r\nZürich,21.0\r\n"


def test_class_probabilities_become_columns(command):
    model = parse(
        "g (float[n, 2] x) => (p) { p = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 7]>(x) }"
    )
    assert rows(score(command, "a,b\n0.25,0.75\n", model=model).out) == [
        ["p_3", "p_7"],
        ["0.25", "0.75"],
    ]


@pytest.mark.parametrize(
    "features", [{"a": [1.5, 3, 5], "b": [2, 4, 6]}, {"x": [[1.5, 2], [3, 4], [5, 6]]}]
)
def test_parquet_in_and_out(command, features):
    parquet.write_table(arrow.table({"id": [None, None, "=c"], **features}), "t.parquet")
    words = "-i", "t.parquet", "-o", "out.parquet", "--keep", "id", "--batch-size", "2"
    assert command("run", weighing(), *words) == (0, "", "")
    assert parquet.read_table("out.parquet").to_pydict() == {
        "id": [None, None, "=c"],
        "y": [21.5, 43, 65],
    }


@pytest.mark.parametrize(
    "features, message",
    [
        ({"a": [1, None], "b": [2, 4]}, 'column "a", row 2: the cell is empty'),
        ({"a": ["x"], "b": [2]}, 'column "a"'),
        ({"a": [1e39], "b": [2]}, "too large for float32"),
        ({"x": [[1], [2, 3, 4]]}, "differ in length"),
    ],
)
def test_bad_parquet_is_explained(command, features, message):
    parquet.write_table(arrow.table(features), "t.parquet")
    assert message in command("run", weighing(), "-i", "t.parquet").err


def test_memory_does_not_grow_with_the_table(command):
    score(command, "a,b\n1,2\n")
    Path("t.csv").write_text("id,a,b\n" + f"{'x' * 2000},1,2\n" * 5000)
    tracemalloc.start()
    try:
        command(
            "run", "model.onnx", "-i", "t.csv", "--keep", "id", "-o", "o.csv", "--batch-size", "50"
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("o.csv") / 2
