import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.studies import study
from torch_lot.datasets.labels import are_measurements, check_spellings, read_labels
from torch_lot.datasets.spreadsheets import as_text, read_table, write_table
from torch_lot.lightning import TableDataModule
from torch_lot.sklearn import LOTTransformer


def points(tmp_path, content, **options):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return TableDataModule(tmp_path, **options).example().points[0].tolist()


SAVED = {
    "plain": "x,y\n1.5,-2\n3,4e3",
    "Excel": "\ufeffx,y,,\r\n1.5,-2,,\r\n3,4.00E+03,,\r\n,,,\r\n",
    "Excel in German": "x;y\r\n1,5;-2\r\n3;4000\r\n",
    "semicolons and points": "x;y\n1.5;-2\n3;4000\n",
    "tabs": "x\ty\n1.5\t-2\n\n3\t4000\n",
    "write.csv": '"","x","y"\n"1",1.5,-2\n"2",3,4000\n',
    "write.csv2": '"";"x";"y"\n"1";1,5;-2\n"2";3;4000\n',
    "write.table": '"x"\t"y"\n"1"\t1.5\t-2\n"2"\t3\t4000\n',
    "write.table with spaces": '"x" "y"\n"1" 1.5 -2\n"2" 3 4000\n',
    "pandas": ",x,y\n0,1.5,-2.0\n1,3.0,4000.0\n",
    "pandas twice": ",Unnamed: 0,x,y\n0,0,1.5,-2.0\n1,1,3.0,4000.0\n",
    "typed": "\n x , y\n1.5, -2\n3, 4000 \n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_the_same_however_it_was_saved(name, tmp_path):
    assert points(tmp_path, SAVED[name]) == [[1.5, -2], [3, 4000]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("1.5,2\n3,4\n", "must name the columns"),
        ("Export\nx,y\n1,2\n", "title"),
        ("x,x\n1,2\n", "two columns named 'x'"),
        ("x,y\n1,2\n\n3,\n", "line 4: column 'y' holds nothing"),
        ("x,y\n1,2\n3\n", "line 3: column 'y' holds nothing"),
        ("x,y\n1,2\nTotal,2\n", "line 3: column 'x' holds 'Total'"),
        ("x,y\n1,2\n3,4,5\n", "does not fit its header"),
        ("x;y\n1,5;1.234\n", "holds '1.234'"),
        ("x\ty\n1,234\t2\n", "decimals or thousands"),
        ("x,µm\n1,2\n".encode("cp1252"), "CSV UTF-8"),
        ("id,x\n" + "".join(f"{k},{k % 3}\n" for k in range(20)), "'id' .*counts the rows"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused_with_the_cause(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        points(tmp_path, content)


def test_listed_columns_leave_the_others_out(tmp_path):
    content = "name,y,count,x\nfirst,2,1,1\nsecond,4,3,3\n"
    assert points(tmp_path, content, columns=["x", "y"]) == [[1, 2], [3, 4]]
    data = TableDataModule(tmp_path, columns=["x"], weight_column="count")
    assert data.example().weights.tolist() == [[0.25, 0.75]]


FILES = ["007.csv", "7.csv", "site/é.b.csv", "spare.csv"]


def labels(tmp_path, content, column=None):
    (path := tmp_path / "labels.csv").write_text(content, "utf-8")
    return read_labels(path, column, FILES)


@pytest.mark.parametrize(
    "content",
    [
        "file,kind\n007,01\n7.csv,None\né.b,x y\n",
        '"","file","kind"\n"1","007","01"\n"2","7","None"\n"3","é.b","x y"\n"4","spare",NA\n',
        ",kind\n007,01\n7,None\nsite/e\u0301.b.csv,x y\n",
        "file;age;Label\n'007;1;01 \n7.CSV;2;None\nC:\\data\\site\\é.b.csv;3;x y\nspare;4;\n",
    ],
)
def test_labels_find_their_files_and_stay_text(content, tmp_path):
    assert labels(tmp_path, content) == ["01", "None", "x y", None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,kind\n007,a\n8,b\n", "line 3: '8' names no sample"),
        ("file,kind\n007,a\n007.csv,b\n", "two labels"),
        ("007,a\n7,b\n", "needs a header"),
        ("file,kind,age\n007,a,3\n", "label_column"),
    ],
)
def test_labels_that_are_in_doubt_are_refused(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        labels(tmp_path, content)


def test_numbers_are_classes_or_measurements_and_the_rest_is_refused():
    assert not are_measurements(["0", "1", "2"], 12, "f")
    assert are_measurements(["0.5", "1"], 12, "f")
    assert are_measurements(list(map(str, range(9))), 12, "f")
    with pytest.raises(ValueError, match="set task"):
        are_measurements(list(map(str, range(50))), 1000, "f")
    with pytest.raises(ValueError, match="'<5' is no number"):
        are_measurements(["1.5", "2.5", "<5"], 12, "f")
    with pytest.raises(ValueError, match="'AML' and 'aml'"):
        check_spellings(["A", "AML", "a", "aml"], "f")


def test_a_long_tables_totals_are_no_sample(tmp_path):
    (path := tmp_path / "long.csv").write_text("who,x\na,1\na,5\nTotal,6\n")
    with pytest.raises(ValueError, match="totals, on line 4"):
        TableDataModule(path, sample_column="who").example()


@pytest.mark.parametrize(
    "name", ["=A1", "+x", "-x", "@x", " =x", "007", "1e5", "1.50", "3-4", "SEPT2"]
)
def test_a_name_that_a_spreadsheet_would_change_is_marked_as_text(name):
    assert as_text(name) == "'" + name


@pytest.mark.parametrize("name", ["cat", "10", "0", "-1", "0.5", "007.png", "3 - three"])
def test_other_names_are_left_alone(name):
    assert as_text(name) == name


@given(st.lists(st.text("aé=+-@',;\"1 \n", min_size=1).map(str.strip).filter(len), min_size=1))
def test_any_name_can_be_read_back(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("table") / "names.csv"
    write_table(path, ["sample", "score"], [[name, 1.5] for name in names], names)
    assert read_table(path, text=True)["sample"].str.removeprefix("'").tolist() == names


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (lambda k: {"outcome": k % 2}, "'outcome' .*one value in each sample"),
        (lambda k: {"n": 1000 * k + np.arange(100 + k) ** 2}, "'n' .*counts the rows"),
        (lambda k: {"Time": np.arange(100 + k) // 3 / 7}, "'Time' .*counts the rows"),
    ],
)
def test_a_column_that_would_give_a_sample_away_must_be_asked_for(column, cause, tmp_path):
    tables = [table.assign(**column(k)) for k, table in enumerate(study(4)[0])]
    for k, table in enumerate(tables):
        table.to_csv(tmp_path / f"{k}.csv", index=False)
    with pytest.raises(ValueError, match=cause):
        TableDataModule(tmp_path).example()
    with pytest.raises(ValueError, match=cause):
        LOTTransformer().fit(tables)
    assert LOTTransformer(size=2, columns=tables[0].columns).fit_transform(tables).shape == (4, 8)


def test_two_columns_that_both_name_the_files_are_in_doubt(tmp_path):
    (path := tmp_path / "labels.csv").write_text("no,patient,kind\n1,2,a\n2,1,b\n")
    with pytest.raises(ValueError, match="'no' and 'patient' both name"):
        read_labels(path, "kind", ["1.csv", "2.csv"])
    path.write_text('"",patient,kind\n1,2,a\n2,1,b\n')
    assert read_labels(path, None, ["1.csv", "2.csv"]) == ["b", "a"]
