"""The splicer, checked by the standard library's zlib."""

import io
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from isal import isal_zlib
from zlib_ng import zlib_ng

from tms_wheelkit.wheel.splice import WINDOW, Copy, Deflater, inflate_to, splice

pytestmark = pytest.mark.quick
MIB = 1 << 20


def filler(kind, size, seed=0):
    """Bytes for which a compressor picks stored blocks, long matches, or matches that reach far back."""
    rng = random.Random(seed)
    if kind == "noise":
        return rng.randbytes(size)
    if kind == "zeros":
        return bytes(size)
    if kind == "echo":
        return (rng.randbytes(WINDOW - 300) * (size // (WINDOW - 300) + 1))[:size]
    words = [rng.randbytes(rng.randint(8, 40)) for _ in range(400)]
    return b"".join(rng.choices(words, k=size // 8 + 1))[:size]


def compressed(data, module=zlib, level=6, memory=8, strategy=0, flush=zlib.Z_NO_FLUSH, every=MIB):
    if module is isal_zlib:
        compressor = module.compressobj(level % 4, wbits=-15)
        flush = flush if flush in (zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH) else zlib.Z_NO_FLUSH
    else:
        compressor = module.compressobj(level, zlib.DEFLATED, -15, memory, strategy)
    pieces = (data[start : start + every] for start in range(0, len(data), every))
    return (
        b"".join(compressor.compress(piece) + compressor.flush(flush) for piece in pieces)
        + compressor.flush()
    )


def spliced(stream, old, new, *, shortest_run=1 << 15, chunk=MIB, workers=2):
    """The new stream, once zlib has accepted it, and the share of the old one that was copied."""
    copy = io.BytesIO()
    chunks = (stream[start : start + chunk] for start in range(0, len(stream), chunk))
    inflated = inflate_to(copy, chunks, len(old), shortest_run)
    assert (copy.getvalue(), inflated.size, inflated.crc) == (old, len(old), zlib.crc32(old))
    with ThreadPoolExecutor(workers) as pool:
        parts = list(splice(inflated.runs, io.BytesIO(new), Deflater(pool, workers)))
    result = b"".join(stream[p.start : p.end] if isinstance(p, Copy) else p for p in parts)
    inflater = zlib.decompressobj(-15)
    assert inflater.decompress(result) == new
    assert inflater.eof and not inflater.unused_data
    return result, sum(p.end - p.start for p in parts if isinstance(p, Copy)) / len(stream)


fillers = st.builds(
    filler,
    st.sampled_from(["noise", "zeros", "echo", "words"]),
    st.integers(0, 40) | st.integers(20_000, 120_000),
    st.integers(0, 3),
)
compressors = st.fixed_dictionaries(
    {
        "module": st.sampled_from([zlib, zlib_ng, isal_zlib]),
        "level": st.integers(0, 9),
        "memory": st.sampled_from([1, 4, 8, 9]),
        "strategy": st.sampled_from([0, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED]),
        "flush": st.sampled_from(
            [zlib.Z_NO_FLUSH, zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH]
        ),
        "every": st.sampled_from([3000, WINDOW, 50_001]),
    }
)


@st.composite
def old_and_new(draw):
    old = new = b"".join(draw(st.lists(fillers, max_size=5)))
    for _ in range(draw(st.integers(0, 4))):
        start, end = sorted(draw(st.integers(0, 1000)) * len(new) // 1000 for _ in range(2))
        head, middle, tail = new[:start], new[start:end], new[end:]
        flipped = bytes(byte ^ 1 for byte in middle[:1]) + middle[1:]
        edits = [
            (flipped, tail),
            (tail,),
            (draw(fillers), middle, tail),
            (tail, middle),
            (middle, middle, tail),
            (),
        ]
        new = head + b"".join(edits[draw(st.integers(0, len(edits) - 1))])
    return old, new


@settings(max_examples=200)
@given(old_and_new(), compressors, st.sampled_from([1, 5000, 1 << 17]), st.sampled_from([97, 4096, MIB]))
def test_any_edit_of_any_stream_inflates_to_the_new_data(data, compressor, shortest_run, chunk):
    old, new = data
    stream = compressed(old, **compressor)
    result, _ = spliced(stream, old, new, shortest_run=shortest_run, chunk=chunk)
    assert result == stream or old != new


@pytest.fixture(scope="module")
def large():
    old = b"".join(filler("words", MIB // 2, seed) for seed in range(8))
    return old, compressed(old, memory=4)


@pytest.mark.parametrize(
    "edit",
    [
        lambda old: old[:MIB] + b"changed" + old[MIB + 7 :],
        lambda old: old + b"appended",
        lambda old: b"shifted" + old,
        lambda old: b"a" + old[:MIB] + b"bb" + old[MIB : 3 * MIB] + old[3 * MIB + 5000 :] + b"ccc",
        lambda old: old[2 * MIB :] + old[: 2 * MIB],
    ],
    ids=["changed", "appended", "shifted", "several-shifts", "swapped"],
)
def test_what_is_unchanged_is_copied_wherever_it_went(large, edit):
    old, stream = large
    result, share = spliced(stream, old, edit(old))
    assert share > 0.8
    assert len(result) < 1.01 * len(stream)


def test_a_run_is_not_copied_when_only_its_history_changed():
    old = filler("echo", WINDOW + 20_000)
    stream = compressed(old, flush=zlib.Z_SYNC_FLUSH, every=WINDOW)
    new = old[:1000] + b"changed" + old[1007:]
    assert spliced(stream, old, new)[1] == 0


def test_the_bytes_do_not_depend_on_the_number_of_workers(large):
    new = large[0][: 2 * MIB]
    assert len({spliced(compressed(b""), b"", new, workers=workers) for workers in (1, 3)}) == 1


@pytest.mark.parametrize(
    ("spoil", "limit", "message"),
    [
        (lambda stream: stream[:-20], MIB, "cut short"),
        (lambda stream: b"", MIB, "cut short"),
        (lambda stream: b"\x07" + stream, MIB, "invalid block type"),
        (lambda stream: stream, 100, "more data than declared"),
    ],
)
def test_a_bad_stream_is_refused(spoil, limit, message):
    with pytest.raises(ValueError, match=message):
        inflate_to(io.BytesIO(), [spoil(compressed(filler("words", 50_000)))], limit)


@pytest.mark.parametrize("kind", ["noise", "zeros", "words"])
def test_a_zlib_ng_that_hides_its_functions_deflates_changed_data_whole(monkeypatch, kind):
    monkeypatch.setattr("tms_wheelkit.wheel.splice._library", object)
    old = filler(kind, 3 * MIB)
    stream = compressed(old, flush=zlib.Z_SYNC_FLUSH)
    assert spliced(stream + b"junk", old, old, chunk=5000)[0] == stream
    assert spliced(stream, old, old + b"more")[1] == 0
    for bad, limit in ((stream[:-9], len(old)), (stream, len(old) - 1), (b"\x07" + stream, len(old))):
        with pytest.raises(ValueError, match=r"cut short|more data|invalid"):
            inflate_to(io.BytesIO(), [bad], limit)
