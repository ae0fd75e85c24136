"""The frame parser and the payload encodings."""

import re
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gcodec.runtime import InputError
from gcodec.runtime.link import frames
from gcodec.runtime.link.frames import Frame, FrameReader, Header, Kind, ProtocolError
from gcodec.runtime.link.gauge import Gauge
from gcodec.runtime.link.packing import METHODS, Encoding, Packer, unpack
from support.bundles import ROOT, uniform

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
WORDS = st.lists(st.sampled_from([0, 0, 1, 0x80000000, 0x3F800000, 0xFFFFFFFF]), min_size=1, max_size=70)
ACTIVATIONS = memoryview(np.maximum(uniform(20_000), 0).tobytes())


def parsed(data, step, admit):
    reader, found = FrameReader(admit), []
    for start in range(0, len(data), step):
        reader.feed(data[start : start + step])
        found += iter(reader.pop, None)
    return found, reader.is_mid_frame


@SEEDED
@given(st.lists(st.binary(max_size=90), max_size=6), st.integers(1, 400), st.integers(0, 3))
def test_frames_survive_any_split_and_skipped_ones_leave_no_trace(bodies, step, dropped):
    sent = [Frame(Header(Kind.REQUEST, number=index, size=len(body)), body) for index, body in enumerate(bodies)]
    data = b"".join(frames.encode(*frame) for frame in sent)
    whole = sent[: -1 if dropped else None]
    found = parsed(data[: len(data) - dropped], step, lambda header: header.number % 3 != 1)
    assert found == ([frame for frame in whole if frame.header.number % 3 != 1], bool(dropped and sent))


@SEEDED
@given(st.dictionaries(st.integers(0, 179), st.integers(0, 255), max_size=5), st.integers(1, 200))
def test_a_garbled_stream_gives_the_same_frames_or_refusal_however_it_is_split(changes, step):
    data = bytes(
        changes.get(i, byte) for i, byte in enumerate(frames.encode(Header(Kind.REQUEST, size=8), bytes(8)) * 3)
    )

    def outcome(step):
        try:
            return parsed(data, step, lambda _: True)
        except ProtocolError as error:
            return error.reason

    assert outcome(step) == outcome(1)


@SEEDED
@given(WORDS, st.sampled_from(METHODS), st.dictionaries(st.integers(0, 60), st.integers(0, 255), max_size=2))
def test_encodings_are_lossless_and_damage_is_an_input_error(words, method, changes):
    payload = np.array(words, "<u4").tobytes()
    body, header = method.pack(memoryview(payload)), Header(Kind.REQUEST, method.encoding, payload_size=len(payload))
    assert unpack(Frame(header, body)) == payload
    for garbled in (bytes(changes.get(index, byte) for index, byte in enumerate(body)), body[:-1], body + b"0"):
        try:
            assert len(unpack(Frame(header, garbled))) == len(payload) and len(garbled) == len(body)
        except InputError:
            assert garbled != body


@pytest.mark.parametrize("encoding", [Encoding.ZLIB, Encoding.PLANES, 9])
def test_a_body_cannot_inflate_past_its_header(encoding):
    with pytest.raises(InputError):
        unpack(Frame(Header(Kind.REQUEST, encoding, payload_size=64), zlib.compress(bytes(1 << 24))))


def test_compression_is_used_only_where_it_pays():
    noise = memoryview(np.random.default_rng(0).bytes(80_000))
    encoding, body = Packer().pack(ACTIVATIONS, 1e5)
    assert encoding != Encoding.PLAIN and len(body) < 0.55 * len(ACTIVATIONS)
    for payload, rate, overlapped in [
        (ACTIVATIONS, 0, None),
        (ACTIVATIONS, 1e9, None),
        (noise, 1e5, None),
        (ACTIVATIONS, 1e5, 9.0),
    ]:
        assert Packer().pack(payload, rate, overlapped) == (Encoding.PLAIN, payload)


def test_the_gauge_sees_the_rate_through_a_queue():
    gauge = Gauge()
    gauge.see_greeting(0.02)
    for index in range(1, 9):
        gauge.see_visit(sent_at=0.0, answered_at=0.1 * index + 0.02 + 0.003, held=0.003, size=125_000)
    assert gauge.rate == pytest.approx(1.25e6)


def test_the_documented_example_is_what_is_sent():
    lines = re.findall(r"^    ((?:[0-9a-f]{2} )+) ", (ROOT / "docs/protocol.md").read_text(), re.MULTILINE)
    body = np.uint32([1, 0]).tobytes() + np.float32([1, -2]).tobytes()
    header = Header(Kind.REQUEST, partition=1, number=7, plan=bytes(range(16)), size=16, payload_size=16)
    assert bytes.fromhex("".join(lines)) == frames.encode(header, body)
