import json

import pytest
import torch

from pyro_ib.information.fitted_rows import FittedRows


@pytest.mark.parametrize("rows", [200, 50_000])
def test_training_rows_are_known_in_any_order_part_or_precision(rows):
    x, new = torch.randn(2, rows, 3)
    record = FittedRows.from_json(json.loads(json.dumps(FittedRows().including((x, None)).as_json())))
    for same in (x, x.flip(0), x.double(), x[:150], torch.cat([x, new[: rows // 4]])):
        assert record.holds((same,))
    assert not any(record.holds((part,)) for part in (new, *new[:200].split(20), *new[:20].split(1)))
    assert record.including((new,)).holds((new,))
    assert record.including((x,)) == record


def test_one_row_cannot_be_looked_up():
    x = torch.randn(500, 3)
    record = FittedRows().including((x,))
    assert not any(record.holds((row,)) for row in x[:50].split(1))
    assert len(json.dumps(record.as_json())) < 500


@pytest.mark.parametrize("columns", [2, 8, 11])
def test_new_rows_of_few_categories_are_not_taken_for_training_rows(columns):
    x, new = torch.randint(2, (2, 1000, columns)).float()
    record = FittedRows().including((x,))
    assert record.holds((x.flip(0),))
    assert not record.holds((new,))
