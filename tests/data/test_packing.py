from hypothesis import given
from hypothesis import strategies as st

from trunkline.data.packing import pack_block


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_every_row_is_in_one_pack(sizes):
    fitted, in_order = pack_block(sizes, 20, False), pack_block(sizes, 20, True)
    assert (
        sorted(row for pack in fitted for row in pack)
        == [row for pack in in_order for row in pack]
        == list(range(len(sizes)))
    )
    totals = sorted(sum(sizes[row] for row in pack) for pack in fitted)
    assert totals[-1] <= 20 and (len(totals) == 1 or totals[0] + totals[1] > 20)


def test_a_row_goes_to_the_tightest_pack_that_fits():
    assert pack_block([1, 6, 5, 4, 3], 10, False) == [[1, 3], [2, 4, 0]]
