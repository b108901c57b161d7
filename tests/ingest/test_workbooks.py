from datetime import datetime, timedelta

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from support.logs import PLANT, look, quarter_hours, read, said, successive, write_csv

from rlpipe.errors import InputError

HEADER = ["timestamp", "temp", "valve"]


def rows(numbers):
    return [[datetime(2024, 6, 1) + timedelta(minutes=15 * n), n, 1.234] for n in numbers]


def workbook(path, hidden=(), epoch=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.epoch = epoch or book.epoch
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


@pytest.fixture
def months(tmp_path):
    return workbook(
        tmp_path / "log.xlsx",
        hidden=["Old"],
        About=[["Exported by the historian"]],
        Empty=[],
        March=[["Line 2", datetime(2024, 7, 1)], [], HEADER, ["", "°C", "%"], *rows(range(4))],
        April=[[], [None, *HEADER[::-1]], *([None, *row[::-1]] for row in rows(range(4, 8)))],
        Old=[HEADER, *rows(range(50, 55))],
    )


def test_the_visible_sheets_make_one_table(months):
    found = read(months, **PLANT)
    assert (found.pairs, found.summary.period) == (successive(range(8)), 900)
    assert found["action"].tolist() == pytest.approx([1.234] * 7)
    assert "sheet 'About'" in found.said("not-a-log")


def test_sheets_can_be_chosen(months):
    assert read(months, **PLANT, sheet="april").pairs == successive(range(4, 8))
    assert read(months, **PLANT, sheet=["Old"]).pairs == successive(range(50, 55))
    with pytest.raises(InputError, match=r"no sheet 'May', only .*'March'"):
        look(months, **PLANT, sheet="May")


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_its_own_dates_and_numbers_ignore_how_text_beside_it_is_written(tmp_path, epoch):
    book = workbook(tmp_path / "a.xlsx", epoch=epoch, Data=[HEADER, *rows(range(2))])
    text = write_csv(tmp_path / "b.csv", ";".join(HEADER), "01/06/2024 00:30;2;1,234")
    found = read([book, text], **PLANT, time_format="%d/%m/%Y %H:%M", decimal=",")
    assert found.pairs == successive(range(3))
    assert found["action"].tolist() == pytest.approx([1.234] * 2)


def test_a_date_and_a_time_in_two_columns(tmp_path):
    lines = [[time.date(), time.time(), *rest] for time, *rest in rows(range(94, 99))]
    path = workbook(tmp_path / "log.xlsx", Data=[["Date", "Time", "temp", "valve"], *lines])
    assert read(path, **PLANT).pairs == successive(range(94, 99))


def test_a_finding_names_the_sheet_and_the_row_as_excel_shows_them(tmp_path):
    lines = rows(range(5))
    lines[2][1] = "Bad Input"
    path = workbook(tmp_path / "log.xlsx", Data=[[], [], HEADER, *lines])
    assert "log.xlsx, sheet 'Data', line 6, column 'temp'" in said(look(path, **PLANT), "bad-rows")


def test_an_error_cell_is_lost_and_never_held(tmp_path):
    lines = rows(range(8))
    lines[3][1], lines[6][2] = "#DIV/0!", None
    path = workbook(tmp_path / "log.xlsx", Data=[HEADER, *lines])
    assert read(path, **PLANT, hold="*").pairs == successive(range(3), range(4, 8))


def test_a_sheet_may_have_one_reading_on_each_row(tmp_path):
    cells = [line.split(",") for line in quarter_hours(range(4))]
    lines = [
        [tag, row[0], float(row[n])] for row in cells for n, tag in ((1, "temp"), (2, "valve"))
    ]
    path = workbook(tmp_path / "log.xlsx", Data=[["tag", "time", "value"], *lines])
    assert read(path, **PLANT).pairs == successive(range(4))


def test_a_damaged_workbook_is_refused(months):
    content = months.read_bytes()
    for damaged in (content[:-100], content[:2000] + bytes(900) + content[2900:]):
        months.write_bytes(damaged)
        with pytest.raises(InputError, match=r"log\.xlsx: .*(damaged|cannot be read)"):
            look(months, **PLANT)
