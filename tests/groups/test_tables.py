"""Tables as arrays and as files: well-formed, with extra text, and invalid."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from flowsim.groups import group
from flowsim.support.errors import InputError

DATA = Path(__file__).parents[1] / "data"
GAP_TABLES = {
    name: np.array(json.loads((DATA / "groups" / f"{name}.json").read_text())["table"])
    for name in ("C2", "C2xC2", "S3", "Q8", "A5")
}


@pytest.fixture
def read_table(tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8", newline="")
        return group(tmp_path / "table.csv").table

    return read


def relabel_table(table, rng):
    order = rng.permutation(len(table))
    return np.argsort(order)[table[np.ix_(order, order)]]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def to_labelled_frame(table, names=None):
    names = np.array(names or [f"g{k}" for k in range(len(table))])
    return pd.DataFrame(names[table], index=names, columns=names)


def format_markdown(table):
    header, *rows = csv.reader(to_labelled_frame(table).to_csv().splitlines())
    return join_rows([["", *row, ""] for row in [header, ["---"] * len(header), *rows]], " | ")


def format_latex(table):
    header, *rows = csv.reader(to_labelled_frame(table).to_csv().splitlines())
    header = [r"$\circ$", *(rf"$\mathbf{{g}}_{{{name[1:]}}}$" for name in header[1:])]
    rows = [[f"$g_{name[1:]}$" for name in row] for row in rows]
    body = join_rows([header, *rows], " & ").replace("\n", " \\\\ \\hline % a row\n")
    return f"\\begin{{tabular}}{{c|*{{{len(table)}}}{{c}}}}\\toprule\n{body}\\end{{tabular}}"


def to_triples_frame(table):
    return pd.DataFrame([(*ab, c) for ab, c in np.ndenumerate(table)], columns=["a", "b", "ab"])


@pytest.mark.parametrize("path", sorted(DATA.glob("tables/[QS]*")), ids=lambda path: path.name)
def test_saved_tables(path):
    finite_group = group(str(path))
    assert finite_group.name == path.name
    assert_array_equal(finite_group.table, GAP_TABLES[path.name[:2]])


FORMATTERS = {
    "one-based": lambda t: join_rows(t + 1),
    "tabs": lambda t: join_rows(t, "\t"),
    "spaces": lambda t: join_rows(t + 1, "   "),
    "comma and tab": lambda t: join_rows(t, ",\t"),
    "decimal commas": lambda t: join_rows(t * 1.0, ";").replace(".", ","),
    "exponents": lambda t: join_rows([[f"{x:.0E}" if x < 10 else x for x in row] for row in t]),
    "python": lambda t: f"table = {t.tolist()}",
    "json": lambda t: json.dumps({"table": t.tolist(), "other": [[1]]}, indent=1),
    "numpy": lambda t: np.array2string(t, threshold=10**6),
    "mathematica": lambda t: str((t + 1).tolist()).replace("[", "{").replace("]", "}"),
    "pandas": lambda t: pd.DataFrame(t).to_csv(),
    "pandas one-based": lambda t: pd.DataFrame(t + 1).to_csv(),
    "pandas header": lambda t: pd.DataFrame(t).to_csv(index=False),
    "R": lambda t: pd.DataFrame(t + 1, index=range(1, len(t) + 1)).add_prefix("V").to_csv(),
    "names": lambda t: to_labelled_frame(t).to_csv(sep=";"),
    "names, spaced": lambda t: to_labelled_frame(t).to_csv().replace(",", ", "),
    "names, aligned": lambda t: to_labelled_frame(t).to_string(),
    "names, quoted": lambda t: to_labelled_frame(t).to_csv(quoting=csv.QUOTE_ALL),
    "corner": lambda t: to_labelled_frame(t).to_csv(index_label="*"),
    "corner #": lambda t: to_labelled_frame(t).to_csv(index_label="#"),
    "header only": lambda t: to_labelled_frame(t).to_csv(index=False),
    "labels only": lambda t: to_labelled_frame(t).to_csv(header=False),
    "rows reversed": lambda t: to_labelled_frame(t)[::-1].to_csv(),
    "numbers as names": lambda t: to_labelled_frame(t, list(range(len(t)))[::-1]).to_csv(),
    "cycles": lambda t: to_labelled_frame(
        t, [f"(1,{k + 2})(0)" for k in range(len(t))]
    ).to_string(),
    "markdown": format_markdown,
    "markdown, bold": lambda t: re.sub(r"(?m)^ \| (g\d)", r"| **\1**", format_markdown(t)),
    "json, later key": lambda t: json.dumps({"irreps": [[0] * 99] * 2, "table": t.tolist()}),
    "json, names": lambda t: json.dumps(
        {
            "elements": list(to_labelled_frame(t)),
            "cayley_table": to_labelled_frame(t).to_numpy().tolist(),
        },
        indent=2,
    ),
    "gap record": lambda t: f"rec( gens := [ [ 1, 2 ], [ 2, 1 ] ], table := {(t + 1).tolist()} );",
    "gap names": lambda t: to_labelled_frame(t).to_string().replace("g0", "<identity> of ..."),
    "sage": lambda t: "".join(f"[{join_rows([row], '  ').strip()}]\n" for row in t),
    "sage, labelled": lambda t: re.sub(
        r"(?m)^(g\d)", r"\1|", "*" + to_labelled_frame(t).to_string()
    ),
    "magma": lambda t: "[\n" + ",\n".join(f"    {row}" for row in (t + 1).tolist()) + "\n]",
    "matlab": lambda t: f"T = [{join_rows(t + 1).strip()}];".replace("\n", "; "),
    "matlab, lines": lambda t: (
        "M = [ ...\n" + join_rows(t + 1, " ").replace("\n", " % row\n") + "];"
    ),
    "residues": lambda t: to_labelled_frame(t, [f"[{k}]" for k in range(len(t))]).to_string(),
    "latex": format_latex,
    "latex matrix": lambda t: (
        "\\begin{pmatrix}" + join_rows(t, "&").replace("\n", r"\\") + r"\end{pmatrix}"
    ),
    "triples": lambda t: to_triples_frame(t).to_csv(index=False),
    "triples, shuffled": lambda t: (
        (to_triples_frame(t) + 1).sample(frac=1, random_state=0).to_csv()
    ),
    "triples, bare": lambda t: join_rows(to_triples_frame(t).to_numpy(), " "),
    "triples, any columns": lambda t: (
        to_triples_frame(t).assign(n="x")[["ab", "b", "n", "a"]].to_csv(index=False)
    ),
    "triples, names": lambda t: (
        to_triples_frame(t).map(["e", "a", "b", "ab", *"wxyz"].__getitem__).to_csv(index=False)
    ),
    "triples, json": lambda t: json.dumps(to_triples_frame(t).to_numpy().tolist()),
}
DECORATIONS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n\n" + text.replace("\n", " \n\n"),
    "title": lambda text: f"Cayley table, by hand\nGroup 1\n\n{text}\nSource: my notes\n",
    "comment": lambda text: f"# 0 is the identity\n{text}",
}


@pytest.mark.parametrize("format_name", FORMATTERS)
@pytest.mark.parametrize("name", ["C2", "C2xC2", "S3", "Q8"])
def test_formats_keep_the_element_order(read_table, format_name, name):
    rng = np.random.default_rng(0)
    for label, decorate in DECORATIONS.items():
        table = GAP_TABLES[name] if label == "clean" else relabel_table(GAP_TABLES[name], rng)
        assert_array_equal(
            read_table(decorate(FORMATTERS[format_name](table))), table, err_msg=label
        )


@pytest.mark.parametrize("format_name", ["numpy", "names", "pandas one-based"])
def test_long_lines(read_table, format_name):
    assert_array_equal(read_table(FORMATTERS[format_name](GAP_TABLES["A5"])), GAP_TABLES["A5"])


def test_spreadsheet_margins_and_typographic_minus(read_table):
    text = "Signs;;;;\n;;;;\n;×;1;−1;\n;1;1;-1;\n;-1;–1;\u00a01;\n;;;;\n"
    assert_array_equal(read_table(text), GAP_TABLES["C2"])


def test_names_need_no_header_if_the_identity_is_first(read_table):
    units = np.outer([1, 3, 5, 7], [1, 3, 5, 7]) % 8
    assert_array_equal(read_table(join_rows(units)), units // 2)
    assert_array_equal(group(units).table, units // 2)
    assert_array_equal(group([["e", "a"], ["a", "e"]]).table, GAP_TABLES["C2"])


@pytest.mark.parametrize("dtype", [np.uint8, ">i4", float, str])
def test_arrays_and_npy_files(tmp_path, dtype):
    array = np.asfortranarray(GAP_TABLES["Q8"] + 1).astype(dtype)
    np.save(tmp_path / "q8.npy", array)
    for spec in (array, array.tolist(), tmp_path / "q8.npy"):
        assert_array_equal(group(spec).table, GAP_TABLES["Q8"])
    assert group(array).name == "table"
    assert array.flags.writeable


def test_npy_files_are_never_unpickled(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.save(tmp_path / "objects.npy", np.array([[TouchOnUnpickle()]]))
    with pytest.raises(InputError, match="pickled objects"):
        group(tmp_path / "objects.npy")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("byte_count", [0, 20, 150])
def test_truncated_npy_files(tmp_path, byte_count):
    path = tmp_path / "cut.npy"
    np.save(path, GAP_TABLES["S3"])
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match="not a complete"):
        group(path)


@pytest.mark.parametrize("seed", range(10))
def test_the_counterexample_is_a_triple_that_is_not_associative(read_table, seed):
    loop = np.loadtxt(DATA / "tables" / "not_associative.csv", delimiter=",", dtype=int)
    # In the product with C2 some generators pass the test, and shuffled rows remove the identity.
    rng = np.random.default_rng(seed)
    table = relabel_table(np.block([[loop, loop + 5], [loop + 5, loop]]), rng)
    table = rng.permutation(table) if seed % 2 else table
    with pytest.raises(InputError, match="not associative") as error:
        read_table(to_labelled_frame(table).to_csv())
    a, b, c, left, *_, right = map(int, re.findall(r"g(\d)", str(error.value).split(": ", 1)[1]))
    assert table[table[a, b], c] == left != right == table[a, table[b, c]]


@pytest.mark.parametrize("format_name", ["one-based", "names, quoted", "corner", "pandas"])
def test_no_single_typo_gives_another_group(read_table, format_name):
    rng = np.random.default_rng(1)
    rows = list(csv.reader(FORMATTERS[format_name](GAP_TABLES["S3"]).splitlines()))
    for i, j in np.ndindex(len(rows), len(rows[0])):
        corrupted = [row.copy() for row in rows]
        corrupted[i][j] = rng.choice(["", "?", "9", rows[-1][-1], rows[-1][-2]])
        try:
            table = read_table(join_rows(corrupted))
        except InputError:
            continue
        assert_array_equal(table, GAP_TABLES["S3"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no table"),
        ("0,1,2\n", "has no table"),
        ("0,1,2\n1,2,0\n", "not square: line 1 to line 2"),
        ("0,1,2,\n1,2,3,\n2,3,0,\n3,0,1,\n", "not square: line 1 to line 4"),
        pytest.param("0,1\n" * 6040, "6,040 lines; the limit is 5,040", id="oversized"),
        ("0,1,2\n1,2\n2,0,1\n", "line 2 splits into '1', '2' but"),
        ("0,1,2\n1,2,0\n2,0\n", "line 3 splits into '2', '0' but"),
        (",1,2,3\n1,0,3,2\n2,3,0,1\n3,2,1,0\n", "line 1 splits into '1', '2', '3' but"),
        ("0,1,2\n1,2,0\n2,0,7\n", "7 in row 3, column 3.*from 0 to 2"),
        ("1,2,3\n2,3,1\n3,1,2.5\n", "2.5 in row 3, column 3.*from 1 to 3"),
        ("n/a,1,2\n1,2,0\n2,0,1\n", "'n/a' in row 1, column 1"),
        ("0,1,2\n1,nan,0\n2,0,1\n", "nan in row 2, column 2"),
        ("1,2,3\n2,3,3\n3,1,2\n", "2·2 and 2·3 are both 3"),
        (",e,a,b\ne,e,a,b\na,a,b,e\nb,b,e,A\n", "'A' in row 3, column 3"),
        (",e,a,a\ne,e,a,b\na,a,b,e\nb,b,e,a\n", "names the element 'a' twice"),
        (",e,a,b\ne,e,a,b\na,a,b,e\na,b,e,a\n", "no row labelled 'b'"),
        ("0,0,0\n0,1,1\n1,0,1\n1,1,0\n1,1,1\n", "1·1 as both 0 and 1"),
        (join_rows(to_triples_frame(GAP_TABLES["S3"]).drop(8).to_numpy()), "but not 1·2"),
        ('[{"table": [[0, 1], [1, 0]]}, {"table": [[1, 0], [0, 1]]}]', "several tables"),
        ("a,b,e\ne,a,b\nb,e,a\n", "add a header row"),
    ],
)
def test_errors_name_the_cause(read_table, text, message):
    with pytest.raises(InputError, match=message):
        read_table(text)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (DATA / "tables" / "not_associative.csv", "not associative"),
        (DATA, "cannot read table file"),
        ("table.xlsx", "save the table as CSV"),
        ("missing.npy", "No such file"),
        ([[0, 1], [1]], "not rectangular"),
        (np.zeros((2, 3)), r"shape \(2, 3\)"),
        ([[0, 1], [0, 1]], "0·0 and 1·0 are both 0"),
    ],
)
def test_invalid_arrays_and_paths_are_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        group(spec)
