"""Tables in text, as people save them: the clean file's numbers, or a refusal that names the place."""

import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockmm
from blockmm.errors import BudgetError, InputError
from tests.support.helpers import normal, product

X = np.array([[1.5, -2.25, 3], [4, 5e-7, 6.125], [7.5, 8, -9], [0.5, 11, 12.75]])
GENES, SAMPLES = ["TP53", "A1BG|1", "größe, total", "7SK"], ["s1", "s 2", "s3"]
FRAME = pd.DataFrame(X, GENES, SAMPLES)
PLAIN = FRAME.to_csv(header=False, index=False)

# The text, and whether its rows and its columns have labels.
SAVED = {
    "plain": (PLAIN, False, False),
    "pandas": (FRAME.to_csv(), True, True),
    "pandas, unnamed": (pd.DataFrame(X).to_csv(), None, False),
    "pandas, no index": (pd.DataFrame(X).to_csv(index=False), False, False),
    "pandas, numbered columns": (pd.DataFrame(X, GENES).to_csv(), True, False),
    "header": (FRAME.to_csv(index=False), False, True),
    "labels": (FRAME.to_csv(header=False, sep="\t"), True, False),
    "German": (FRAME.to_csv(sep=";", decimal=","), True, True),
    "German, plain": (FRAME.to_csv(sep=";", decimal=",", header=False, index=False), False, False),
    "quoted commas": (FRAME.to_csv(decimal=","), True, True),
    "R": (FRAME.to_csv(sep=" ", quoting=2, index_label=False), True, True),
    "R, tabs": (FRAME.to_csv(sep="\t", index_label=False), True, True),
    "all quoted": (FRAME.to_csv(quoting=1, index_label="gene"), True, True),
    "Excel": ("\ufeffExpression,,,\r\n,,,\r\n" + FRAME.to_csv(lineterminator="\r\n") + ",,,\r\n", True, True),
    "old Mac": (PLAIN.replace("\n", "\r"), False, False),
    "titles": ("Run of 3 May\nExported by the core facility\n\n" + FRAME.to_csv(sep="\t"), True, True),
    "empty rows": (PLAIN.replace("\n", "\n\n"), False, False),
    "trailing separators": (FRAME.to_csv().replace("\n", ",\n"), True, True),
    "aligned": ("\n".join("".join(f"{value:12}" for value in row) for row in X), False, False),
    "spaces after commas": (PLAIN.replace(",", ", "), False, False),
    "savetxt": ("# s1,s 2,s3\n" + PLAIN + "# the end\n", False, True),
    "word2vec": ("4 3\n" + pd.DataFrame(X, [*"abcd"]).to_csv(sep=" ", header=False), None, False),
}


def opened(text, name="x.csv", **options):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return blockmm.open_matrix(name, **options)


@pytest.mark.parametrize("way", SAVED)
def test_every_usual_way_gives_the_clean_numbers(way):
    text, has_rows, has_columns = SAVED[way]
    matrix = opened(text)
    assert np.array_equal(matrix, X)
    assert has_rows is None or np.array_equal(matrix.row_labels, GENES if has_rows else None)
    assert np.array_equal(matrix.column_labels, SAMPLES if has_columns else None)


def in_numbers(pattern, replacement):
    """Return a function that respells each decimal number of a text with semicolons."""
    return lambda text: re.sub(
        r"-?\d+\.\d+", lambda number: re.sub(pattern, replacement, number[0]), text.replace(",", ";")
    )


# How people and programs save a file again, and the words of the notice or the refusal if there must be one.
RESAVED = {
    "Windows line ends": (lambda text: text.replace("\n", "\r\n"), None),
    "mixed line ends": (lambda text: text.replace("\n", "\r\n", 2), None),
    "no last line end": (str.rstrip, None),
    "line of spaces": (lambda text: text.replace("\n", "\n  \n", 1), None),
    "byte order mark": (lambda text: text.encode("utf-8-sig"), None),
    "tabs": (lambda text: text.replace(",", "\t"), None),
    "all quoted": (lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text), None),
    "spaces": (lambda text: text.replace(",", ", "), None),
    "decimal commas": (in_numbers(r"\.", ","), None),
    "exponents": (in_numbers(".+", lambda number: f"{float(number[0]):E}"), None),
    "empty last column": (lambda text: text.replace("\n", ",\n"), None),
    "empty last rows": (lambda text: text + ",,,\n" * 2, None),
    "title": (lambda text: "Sales by city\n\n" + text, "is skipped"),
    "details": (lambda text: "Exported:,3 May\nRows:,5\n\n" + text, "is skipped|cells in line"),
    "separator line": (lambda text: "sep=,\n" + text, "is skipped"),
    "code fence": (lambda text: f"```csv\n{text}```\n", "1 cells in line"),
    "UTF-16": (lambda text: text.encode("utf-16"), "encoding="),
    "typographic minus": (in_numbers("-", "\u2212"), "is not a number"),
    "minus in brackets": (in_numbers("-(.+)", r"(\1)"), "is not a number"),
    "trailing minus": (in_numbers("-(.+)", r"\1-"), "is not a number"),
    "thousands commas": (in_numbers(r"(\d)(\d{3})\.", r"\1,\2."), "is not a number"),
    "thousands points": (in_numbers(r"(\d)(\d{3})\.", r"\1.\2,"), "is not a number"),
    "thousands spaces": (in_numbers(r"(\d)(\d{3})\.", "\\1\u00a0\\2,"), "is not a number"),
}


@pytest.mark.parametrize("way", RESAVED)
@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_file_that_is_saved_again_is_never_misread_in_silence(notices, way, is_labelled):
    x = [[1.29, -14.5, 3425.72], [-4.99, 0.31, -2100.5], [7.5, 8.25, 1800.01], [-0.5, 11.1, 9012.75]]
    cities = ["Zürich", "Oslo", "Málaga", "Lima"]
    text = pd.DataFrame(x, cities, SAMPLES).to_csv(header=is_labelled, index=is_labelled, index_label="city")
    save_again, words = RESAVED[way]
    try:
        matrix = opened(save_again(text))
        values = np.asarray(matrix)
    except InputError as error:
        if not words:
            raise
        message = str(error)
    else:
        assert values.tolist() == x
        assert np.array_equal(matrix.row_labels, cities if is_labelled else None)
        assert np.array_equal(matrix.column_labels, SAMPLES if is_labelled else None)
        message = notices()
    assert re.search(words or "", message)


def test_an_empty_last_column_without_a_name_gets_a_notice(notices):
    assert np.array_equal(opened(PLAIN.replace("\n", ",\n")), X)
    assert "end each row are ignored" in notices()


def test_a_numbered_first_row_of_empty_cells_is_kept():
    assert np.array_equal(opened("2\t\na\t1.5\nb\t2.5"), [[np.nan], [1.5], [2.5]], equal_nan=True)


@pytest.mark.parametrize(
    ("text", "width", "notice"),
    [
        (FRAME.assign(id=[7, 3, 9, 4]).to_csv(index=False), 3, "'id' is taken as the labels"),
        (FRAME.assign(Entrez_Gene_Id=[7, 3, 9, 4]).to_csv(), 3, "'Entrez_Gene_Id'"),
        (FRAME.set_axis([7, 3, 9, 4]).to_csv(index_label="GeneID"), 4, "give row_labels='GeneID'"),
        (pd.DataFrame(X).to_csv(header=False), 4, "give row_labels=0"),
    ],
    ids=["last", "beside labels", "hinted", "row numbers"],
)
def test_identifiers_are_never_multiplied_in_silence(notices, text, width, notice):
    values = np.asarray(opened(text))
    assert values.shape == (4, width)
    assert np.array_equal(values[:, -3:], X)
    assert notice in notices()


def test_info_shows_how_the_table_was_read():
    Path("x.gct").write_text(DOUBTFUL["GCT"][0])
    command = [sys.executable, "-m", "blockmm", "info", "x.gct", "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (facts["header"], facts["label_column"], facts["ignored_columns"]) == (2, "Name", ["Description"])


def test_given_labels_replace_those_of_the_file():
    matrix = opened(FRAME.to_csv(), row_labels=False, column_labels=[*"xyz"])
    assert np.array_equal(matrix, X)
    assert (matrix.row_labels, matrix.column_labels.tolist()) == (None, [*"xyz"])


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 6)),
    separator=st.sampled_from(",;\t |"),
    switches=st.tuples(*[st.booleans()] * 5),
    seed=st.integers(0, 999),
)
def test_text_is_never_misread_in_silence(caplog, shape, separator, switches, seed):
    (has_header, has_index, is_named, is_whole, has_comma), random = switches, np.random.default_rng(seed)
    x = random.integers(0, 50, shape) if is_whole else random.standard_normal(shape)
    frame = pd.DataFrame(x).add_prefix("g", axis=0).add_prefix("s") if is_named else pd.DataFrame(x)
    # Without a header, numbers in the first column are numbers.
    has_index &= has_header or is_named
    # A lone column of decimal commas cannot be told from two columns.
    decimal = "," if has_comma and separator != "," and shape[1] > 1 else "."
    caplog.clear()
    try:
        found = np.asarray(
            opened(frame.to_csv(sep=separator, decimal=decimal, header=has_header, index=has_index))
        )
    except InputError as error:
        assert "pandas.read_csv" in str(error)  # noqa: PT017
    else:
        assert np.array_equal(found, x) or "give header=" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,x,6\n7,8,9", "'x' in row 2, column 2"),
        ("1,2,oops,4\n5,6,7,8\n1,1,1,1", "'oops' in row 1, column 3"),
        ("a,b\n1,2\n\n3,4%", "'4%' in row 4, column 2"),
        ("a,b\n1,2\n#DIV/0!,3\n4,5", "'#DIV/0!' in row 3, column 1"),
        ("#WERT!;#ZAHL!;3\n1;2;3\n4;5;6", "'#WERT!' in row 1, column 1"),
        ('n,v\n1,"[0.1, 0.2, 0.3]"\n2,"[0.4, 0.5, 0.6]"', "not a number|no table|not a table"),
        ("1,2\n3,1e400\n4,5", "'1e400' in row 2, column 2, which is not a valid float64"),
        ("[[1,2,3],[4,5,6]]", "JSON"),
        ('{"a": [1,2,3,4]}', "JSON"),
        ("1,2\n3,4\nx,5\n6,7", "'x' in row 3, column 1"),
        ("smoker,a\nTrue,1.5\nFalse,2\nTrue,3", "'True' in row 2, column 1"),
        ('pay,age\n"52,300.50",31\n"48,100.00",45\n"1,000.75",2', "'52,300.50' in row 2, column 1"),
        ("5%,1,2\n7%,3,4\n9%,5,6", "'5%' in row 1, column 1"),
        ("price;a\n1.200,50 €;1\n-3 €;2\n4 €;7", "in row 2, column 1"),
        ("value\n1,5\n1,7", "decimal commas"),
        ("1,2\n3,True\n4,5", "'True' in row 2, column 2"),
        ("1,2\n3,1_0\n4,5", "'1_0' in row 2, column 2"),
        ("1,5;2,5\n3.5;4,5", "'3.5' in row 2, column 1"),
        ("1,5,3\n4,5\n7,8,9", "2 cells in line 2"),
        ("1,5\n4,5,6\n7,8,9", "2 cells in line 1"),
        ("1,5\n4,5,6\n7,8", "3 cells in line 2"),
        ("1,234\t5\n12\t7,000", "thousands"),
        ("1;2\n".encode("utf-16"), "encoding='utf-16'"),
        ("a,b\nc,d", "no table of numbers"),
        ("id,a,b\nx\0y,1,2\nz,3,4", "NUL character in line 2"),
    ],
)
def test_what_is_no_number_is_refused_with_its_place(text, cause):
    with pytest.raises(InputError, match=cause):
        np.asarray(opened(text))


def test_missing_cells_are_nan_with_a_notice(notices):
    assert np.array_equal(
        opened("a,b\n1,\nNA,4\n5,inf"), [[1, np.nan], [np.nan, 4], [5, np.inf]], equal_nan=True
    )
    assert "2 empty or missing cells" in notices()


def test_every_digit_is_kept():
    cells = ["0.000000000000000012345", *map(repr, normal((99,), dtype=float).tolist())]
    assert np.asarray(opened("\n".join(cells))).ravel().tolist() == [*map(float, cells)]
    assert np.asarray(opened(f"5,2\n{2**53 - 1},1\n", dtype="int64"))[1, 0] == 2**53 - 1
    with pytest.raises(InputError, match=r"'9007199254740993' in row 2, column 1, which is past the 2\*\*53"):
        np.asarray(opened(f"5,2\n{2**53 + 1},1\n", dtype="int64"))


@pytest.mark.parametrize("separator", ",\t ")
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("row", [0, 2, 4])
def test_a_row_of_empty_cells_gets_a_notice(notices, separator, header, width, row):
    frame = pd.DataFrame(np.insert(X, row, np.nan, 0)[:, :width]).add_prefix("s")
    # polars writes no quotes around a lone empty cell.
    text = frame.to_csv(sep=separator, header=header, index=False).replace('""', "" if header else '""')
    assert np.array_equal(opened(text), X[:, :width])
    assert f"such as line {row + 1 + header}, are left out" in notices()


def under(header, labels=None, separator=",", **options):
    rows = pd.DataFrame(X, labels).to_csv(sep=separator, header=False, index=labels is not None, **options)
    return f"{header}\n{rows}"


# The text, the labels of its rows and its columns, and its notice.
DOUBTFUL = {
    "comment of two words": (under("# my data", separator=" "), None, None, ""),
    "comment after a tab": (under("#\tmy\tdata", separator="\t"), None, None, ""),
    "comment under a header": (under("a,b,c\n# m,s,kg"), None, "a b c", "left out"),
    "title with a comma": (under("Run 7, calibrated"), None, None, "is skipped"),
    "short header": (under("a,b,c", [4, 2, 9, 7]), "4 2 9 7", "a b c", "column 0 is taken"),
    "short header, quoted": (under("a,b,c", [".5", "1", "2", "3"], quoting=2), ".5 1 2 3", "a b c", ""),
    "header with no last separator": (under("a,b,c", lineterminator=",\n"), None, "a b c", ""),
    "sample numbers": (under("gene,1003,1001,1002", [*"abcd"]), "a b c d", "1003 1001 1002", "as the names"),
    "wavelengths": (under("nm,400.5,401.0,401.5", [*"abcd"]), "a b c d", "400.5 401.0 401.5", "as the names"),
    "two levels": (under(",ctl,ctl,trt\n,1,2,3", [*"abcd"]), "a b c d", "1 2 3", "is skipped"),
    "quoted years": (under('"2005","2001","2010"'), None, "2005 2001 2010", ""),
    "quoted numbers": (under('"","12","7","30"', [*"1234"], quoting=2), "1 2 3 4", "12 7 30", ""),
    "empty corner": (under(",12,7,30", [4, 2, 9, 7]), "4 2 9 7", "12 7 30", "as the names"),
    "hash label": (under("tag,a,b,c", ["#w", "#x", "y", "z"]), "#w #x y z", "a b c", ""),
    "hash label, no header": (under("", ["#", *"xyz"], " "), "# x y z", None, ""),
    "categories": (under("sex,a,b,c", [*"fmmf"]), "f m m f", "a b c", "'sex' is taken"),
    "units": (under("mass,a,b,c", ["5g", "7g", "1g", "2g"]), "5g 7g 1g 2g", "a b c", ""),
    "intercept": (under("(Intercept),b,c"), None, "(Intercept) b c", ""),
    "padding token": (under("", ["[PAD]", "<s>", "(", "z"], " "), "[PAD] <s> ( z", None, ""),
    "padded title with a year": (under("Year,2020,,\n,a,b,c", [*"wxyz"]), "w x y z", "a b c", "is skipped"),
    "R, no header": (under("", [*"1234"], " ", quoting=2), "1 2 3 4", None, "column 0 is taken"),
    "node2vec": (under("4 3", [7, 0, 3, 5], " "), "7 0 3 5", None, "is skipped"),
    "GCT": (
        under(
            "#1.2\n4\t3\nName\tDescription\ta\tb\tc",
            pd.MultiIndex.from_product([[*"wxyz"], ["gene 1"]]),
            "\t",
        ),
        "w x y z",
        "a b c",
        "'Description'",
    ),
    "GEO": (
        under("!Sample_taxid\t9606\t9606\t9606\n" * 150 + "ID_REF\ta\tb\tc", [*"wxyz"], "\t")
        + "!series_matrix_table_end",
        "w x y z",
        "a b c",
        "is skipped",
    ),
    "quantiles": (under(",a,b,c", ["5%", "25%", "75%", "95%"]), "5% 25% 75% 95%", "a b c", ""),
}


@pytest.mark.parametrize("way", DOUBTFUL)
def test_neither_a_row_nor_a_column_is_gained_or_lost(notices, way):
    text, rows, columns, notice = DOUBTFUL[way]
    matrix = opened(text)
    assert np.array_equal(matrix, X)
    assert np.array_equal(matrix.row_labels, rows and rows.split())
    assert np.array_equal(matrix.column_labels, columns and columns.split())
    assert "could name" not in notices()
    assert notice in notices() if notice else not notices()


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.25\n0.5\n0.125",
        "gene,1003,1001\na,5,2000\nb,0,7\nc,1,1",
        "400.5,401.0,401.5\n1,2,3\n4,5,900\n7,8,9",
        "ctl,ctl,trt\n1,2,1\n.5,.1,.2\n.3,.4,.7\n.9,.8,.6",
    ],
)
def test_a_row_that_could_be_a_header_gets_a_notice(notices, text):
    assert opened(text).shape[0] == 4
    assert "could name the columns" in notices()


@pytest.mark.parametrize("separator", ",\t ")
@pytest.mark.parametrize("place", [0, 8, 150])
@pytest.mark.parametrize("strays", [['"'], ['"the', 'end"'], ['"the', "w", '"a', "#", '12"']])
def test_a_stray_quote_swallows_no_rows(separator, place, strays):
    words, x = [f"w{number}" for number in range(160)], normal((160, 3), dtype=float)
    words[place : place + len(strays)] = strays
    matrix = opened(
        "\n".join(separator.join([word, *map(str, row)]) for word, row in zip(words, x, strict=True))
    )
    assert np.array_equal(matrix, x)
    assert matrix.row_labels.tolist() == words


@pytest.mark.parametrize("separator", ",\t ")
def test_a_quoted_cell_may_hold_line_breaks(separator):
    rows, columns = ["part 1\nof 2", 'a\n\n"b"\nc', "d", "e,\nf"], ["x\ny", "u\nv", "last\n2"]
    matrix = opened(pd.DataFrame(X, rows, columns).to_csv(sep=separator))
    assert np.array_equal(matrix, X)
    assert (matrix.row_labels.tolist(), matrix.column_labels.tolist()) == (rows, columns)


def test_numbered_columns_are_matched_as_a_frames_are():
    pd.DataFrame(X).to_csv("a.csv")
    pd.DataFrame(X.T).to_csv("b.csv")
    assert np.allclose(blockmm.matmul("a.csv", "b.csv"), X @ X.T)
    pd.DataFrame(X.T).iloc[[2, 0, 1]].to_csv("b.csv")
    with pytest.raises(InputError, match="same labels in another order"):
        blockmm.matmul("a.csv", "b.csv")


@pytest.mark.parametrize(
    ("frame", "index"),
    [(FRAME, False), (FRAME, True), (FRAME.rename_axis("gene"), True), (pd.DataFrame(X), True)],
)
@pytest.mark.parametrize("ending", ["csv", "csv.gz"])
def test_a_header_alone_is_an_empty_shard(frame, index, ending):
    Path("parts").mkdir()
    for number, part in enumerate([frame[:0], frame, frame[:0]]):
        part.to_csv(f"parts/{number}.{ending}", index=index)
    matrix = blockmm.open_matrix("parts")
    assert np.allclose(blockmm.matmul(matrix, np.eye(3)), X)
    assert frame is not FRAME or np.array_equal(matrix.row_labels, GENES if index else None)


@pytest.mark.parametrize("shape", [(3, 4), (400, 500)])
@pytest.mark.parametrize("span", [(33, 75), (32, 256), (48, 51), (44, 58)])
def test_printable_bytes_are_plain_values(shape, span):
    x = np.random.default_rng(0).integers(*span, shape, np.uint8)
    assert np.array_equal(opened(x.tobytes(), "x.bin", shape=shape, dtype="uint8"), x)


def test_lines_of_digits_are_plain_values():
    x = np.frombuffer((b"012" * 20 + b"\n") * 5, np.uint8).reshape(5, -1)
    assert np.array_equal(opened(x.tobytes(), "x.geno", shape=x.shape, dtype="uint8"), x)


@pytest.mark.parametrize(
    "text", ["0,1,2,3\n5,6,1,2\n", "a,b,1\nc,d,2\n", "value\n1,5\n2,5\n", "1 2 3", "7\n", "5\n7\n", PLAIN]
)
def test_a_table_is_read_as_bytes_only_with_a_notice(notices, text):
    assert np.asarray(opened(text, "x.dat", shape=(len(text), 1), dtype="uint8")).tobytes() == text.encode()
    assert "looks like text" in notices()


def test_an_open_side_does_not_outweigh_a_telling_ending_or_signature():
    assert np.array_equal(opened("012" * 4, "x.txt", shape=(4, 3), dtype="u1"), [[48, 49, 50]] * 4)
    for data, name in ((PLAIN, "x.csv"), (PLAIN.encode("utf-16"), "x.txt")):
        with pytest.raises(InputError):
            opened(data, name, shape=(-1, 1), dtype="u1")


def test_numbered_identifiers_and_years_are_labels_with_a_notice(notices):
    matrix = opened("id,a,b\n17,1,2\n18,3,4")
    assert (np.asarray(matrix).tolist(), matrix.row_labels.tolist()) == ([[1, 2], [3, 4]], ["17", "18"])
    assert "'id' is taken as the labels" in notices()
    matrix = opened("country,2019,2020,2021\n" + pd.DataFrame(X + 0.1, GENES).to_csv(header=False))
    assert (matrix.shape, matrix.column_labels.tolist()) == ((4, 3), ["2019", "2020", "2021"])


def test_another_encoding_spoils_no_number_and_gets_a_notice(notices):
    matrix = opened(FRAME.to_csv().encode("cp1252"))
    assert np.array_equal(matrix, X)
    assert matrix.row_labels[2] == r"gr\xf6\xdfe, total"
    assert "line 4 is not utf-8; give encoding=" in notices()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8"])
def test_a_given_encoding(notices, encoding):
    matrix = opened(FRAME.to_csv().encode(encoding.replace("-8", "-8-sig")), encoding=encoding)
    assert np.array_equal(matrix, X)
    assert (matrix.row_labels.tolist(), notices()) == (GENES, "")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("position", range(4))
def test_text_columns_are_never_data_wherever_they_stand(notices, separator, position):
    frame = FRAME.reset_index(drop=True)
    for name, texts in {"a": "x y", "b": "stage 2", "c": "z", "d": "?", "gene": GENES}.items():
        frame.insert(position, name, texts)
    matrix = opened(frame.to_csv(index=False, sep=separator, decimal="," if separator == ";" else "."))
    assert np.array_equal(matrix, X)
    assert (matrix.row_labels.tolist(), matrix.column_labels.tolist()) == (GENES, SAMPLES)
    assert "'d', 'c', 'b', 'a'" in notices()


def test_a_last_row_of_totals_gets_a_notice(notices):
    assert opened(FRAME.to_csv() + "Total,13.5,16.75,12.875").shape == (5, 3)
    assert "looks like totals" in notices()


def test_a_missing_first_cell_costs_no_row(notices):
    x = X.copy()
    x[0, 0] = np.nan
    assert np.array_equal(opened(PLAIN.removeprefix("1.5")), x, equal_nan=True)
    assert "give header=0" in notices()


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0,1,2,3\n5,6,1,2", {"header": False, "row_labels": False}, [[0, 1, 2, 3], [5, 6, 1, 2]]),
        ("0.5,0.1\n5,6", {"header": 0}, [[5, 6]]),
        ("1,2,3\n\n7,9\n5,6\n1,1", {"header": 2}, [[5, 6], [1, 1]]),
        ("a title\n" * 300 + "a,b\n5,6", {"header": 300}, [[5, 6]]),
        ("a,b,c\n1,2,3\n4,5,6", {"row_labels": "b"}, [[1, 3], [4, 6]]),
        ("id,b\n1,2\n4,5", {"row_labels": False}, [[1, 2], [4, 5]]),
    ],
    ids=range(6),
)
def test_keywords_settle_a_doubt(notices, text, options, expected):
    assert np.asarray(opened(text, **options)).tolist() == expected
    assert not notices()


@pytest.mark.parametrize("header", [0, 1, 9])
def test_a_header_must_name_the_columns(header):
    with pytest.raises(InputError, match="header="):
        opened("title\n\na,b,c\n1,2,3\n4,5,6", header=header)


def test_another_reading_has_another_fingerprint():
    Path("x.csv").write_text("a,b,c\n1,2,3\n4,5,6\n7,8,9")
    readings = [{}, {"row_labels": 0}, {"row_labels": 1}, {"header": 1}]
    corners = [blockmm.open_matrix("x.csv", **options)[:1, :1].fingerprint() for options in readings]
    assert len(set(map(str, corners))) == len(readings)
    # Stored runs have this key, for a table with or without labels.
    for matrix in (blockmm.open_matrix("x.csv", row_labels=False), opened(FRAME.to_csv())):
        assert matrix.source._key == "text as float64"


@pytest.mark.parametrize(("cell", "dtype"), [("1e-400", "float64"), ("1e-60", "float32")])
def test_a_number_too_small_for_its_type_gets_a_notice(notices, cell, dtype):
    assert not np.asarray(opened("a,b\n0,0.0e-999", dtype=dtype)).any()
    assert not notices()
    assert not np.asarray(opened(f"a,b\n0,{cell}", dtype=dtype)).any()
    assert f"too small for {dtype}" in notices()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, None])
def test_compressed_text(compress):
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.writestr("x.csv", PLAIN)
    assert np.array_equal(
        opened(compress(PLAIN.encode()) if compress else Path("x.zip").read_bytes(), "x"), X
    )


def test_a_type_is_parsed_into_and_a_shape_is_checked():
    assert np.asarray(opened("0,2,1\n2,1,0\n", dtype="int8", shape=(-1, 3))).tolist() == [
        [0, 2, 1],
        [2, 1, 0],
    ]
    with pytest.raises(InputError, match="'300' in row 2, column 1, which is not a valid int8"):
        np.asarray(opened("5,2\n300,1\n", dtype="int8"))
    with pytest.raises(InputError, match="is 2 × 3, not 2 × 5"):
        opened("0,2,1\n2,1,0\n", "x.dat", dtype="int8", shape=(2, 5))


@pytest.mark.parametrize("name", ["x.csv", "parts"])
def test_text_that_does_not_fit_is_parsed_to_scratch(name):
    # The mean gives it one dominant singular value, which the SVD finds in few passes.
    x = (normal((1500, 100), dtype=float) + 1).round(3)
    Path("parts").mkdir()
    for path, rows in {"x.csv": x, "parts/0.csv": x[:700], "parts/1.csv": x[700:]}.items():
        np.savetxt(path, rows, "%.3f", ",")
    tracemalloc.start()
    matrix = blockmm.open_matrix(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes
    with pytest.raises(BudgetError, match=r"out path|np.save"):
        blockmm.matmul(matrix.T, matrix, host_memory="1MB")
    for _ in range(2):
        assert np.allclose(blockmm.matmul(matrix.T, matrix, "c.zarr", host_memory="1MB"), product(x.T, x))
    assert sorted(path.name for path in Path().glob("c.*")) == ["c.zarr"]
    assert np.allclose(blockmm.svd(matrix, "f.zarr", k=1, host_memory="2MB").s, np.linalg.norm(x, 2))
