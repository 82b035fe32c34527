from ledger.totals import totals


def test_adds_by_account():
    assert totals(["food,4.25", "rent,2", "food,1"]) == {"food": 525, "rent": 200}


def test_loses_no_cent():
    assert totals(["stamp,0.29"]) == {"stamp": 29}
