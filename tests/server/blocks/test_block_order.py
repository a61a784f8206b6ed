"""The order of blocks and the table of bits, against plain references."""

import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwire_server.pipeline.block_order import BlockOrder, Windows
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.sources.selection.bit_table import bit_table, ranks_in, select, size_of


def order_of(counts, windows, seed, shuffle=True):
    table = np.array([range(len(counts) + 1), np.cumsum([0, *counts])])
    return BlockOrder(Windows(windows, fingerprint(table)), seed, shuffle, table)


def numbers(order, start, count):
    return order.numbers(np.arange(start, start + count, dtype=np.uint64))


@given(
    counts=st.lists(st.integers(1, 700), min_size=1, max_size=30),
    share=st.floats(0, 1),
    seed=st.integers(0, 2**64 - 1),
    number=st.integers(0, 2**40),
)
def test_each_pass_has_every_sample_once_and_each_window_whole_blocks(counts, share, seed, number):
    windows, total = max(1, round(share * len(counts))), sum(counts)
    order, ends = order_of(counts, windows, seed), np.cumsum(counts)
    found = numbers(order, number * total, total)
    assert sorted(found.tolist()) == list(range(total))
    start, sizes = 0, []
    for window in range(windows):
        blocks = order.blocks_in((number, window))
        size = sum(counts[each] for each in blocks)
        assert set(ends.searchsorted(found[start : start + size], "right")) == set(blocks)
        start, sizes = start + size, [*sizes, len(blocks)]
    assert max(sizes) - min(sizes) <= 1
    scattered = np.random.default_rng(0).integers(0, total, 20)
    assert (
        order.numbers((number * total + scattered).astype(np.uint64)).tolist()
        == found[scattered].tolist()
    )
    assert numbers(order_of(counts, windows, seed, False), total, total).tolist() == list(
        range(total)
    )


def test_a_window_of_sorted_data_has_blocks_from_all_over():
    for seed in range(20):
        classes = np.array(order_of([1] * 1000, 50, seed).blocks_in((0, 7))) // 100
        assert len(set(classes)) == 10


def test_a_block_is_equally_likely_in_every_window():
    order = order_of([1] * 10, 4, 0)
    homes = collections.Counter(
        window for n in range(3000) for window in range(4) if 9 in order.blocks_in((n, window))
    )
    assert np.allclose([homes[n] / 3000 for n in range(4)], [0.3, 0.3, 0.2, 0.2], atol=0.03)


def test_the_order_that_checkpoints_rely_on_is_unchanged():
    assert numbers(order_of([3, 2, 4, 1, 2], 2, 7), 0, 24).tolist() == [
        *(3, 10, 2, 4, 11, 0, 1, 6, 8, 7, 5, 9),
        *(0, 6, 2, 7, 9, 8, 5, 1, 10, 11, 3, 4),
    ]
    assert numbers(order_of([10_000] * 40_000, 1250, 0), 5 * 10**8, 4).tolist() == [
        282650924,
        140654567,
        85728042,
        85726965,
    ]


@given(st.lists(st.lists(st.booleans(), max_size=200), max_size=5))
def test_a_table_of_bits_equals_a_list_of_indices(masks):
    table, whole = (
        bit_table(np.array(each, bool) for each in masks),
        [bit for each in masks for bit in each],
    )
    listed = np.flatnonzero(whole)
    assert size_of(table) == len(listed)
    assert select(table, np.arange(len(listed))).tolist() == listed.tolist()
    places = np.arange(len(whole) + 1)
    assert ranks_in(table, places).tolist() == listed.searchsorted(places).tolist()
