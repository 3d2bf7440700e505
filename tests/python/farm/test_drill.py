from drill_faults import drill


def test_a_short_seeded_drill():
    assert drill(candidates=150, devices=2, seed=1) == []
