"""Keeps the nearest candidates seen so far for a vector of queries, one query a lane.

A key is a squared distance's bits read as an integer. That orders distances as floats would, and orders NaN too,
so nothing here depends on the values being sane.
"""

from collections.abc import Callable
from dataclasses import dataclass

from gcodec.compiler.native.kernels.base import Frame
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    any_lane,
    differs,
    equal,
    greatest,
    intrinsic,
    lanes_of,
    least,
    let,
    loop,
    quotient,
    ramp,
    repeat_while,
    select,
    splat,
    trailing_zeros,
    tree,
)

NO_KEY = 0x7FFFFFFF
WORD = 32
CHUNK = WORD * WORD
_MOST_RANKED = 16


@dataclass(frozen=True)
class Sizes:
    lanes: int
    vectors: int  # of queries
    k: int
    slots: int  # at least k
    groups: int  # a power of two
    spare_groups: int  # 1 if a group's least key may be the query's own, which is not a candidate


class Nearest:
    """For each chunk of candidates, write `keys` and `minima`, then call `absorb` for each vector of queries.

    Candidate c is in group c mod `groups`. The k-th least of the groups' minima bounds the k-th key, so only about
    1.2 k candidates for each query have to be put in order.
    """

    def __init__(self, frame: Frame, sizes: Sizes) -> None:
        self.sizes, self.lanes = sizes, sizes.lanes
        queries = sizes.vectors * sizes.lanes
        # One more vector between the queries' arrays keeps them out of each other's cache sets.
        self.keys = frame.scratch(queries * (CHUNK + WORD + 1), "int32")
        self.minima = frame.scratch(queries * sizes.groups, "int32")
        self.best_keys = frame.scratch(queries * sizes.slots, "int32")
        self.best_ids = frame.scratch(queries * sizes.slots, "int32")
        self._words = frame.scratch(sizes.lanes * (WORD + 1), "int32")

    def key_at(self, vector: Expr, candidate: Expr) -> Expr:
        return (vector * (CHUNK + WORD + 1) + candidate) * self.lanes

    def group_at(self, vector: Expr, group: Expr) -> Expr:
        return (vector * self.sizes.groups + group) * self.lanes

    def slot_at(self, vector: Expr, slot: Expr) -> Expr:
        return (vector * self.sizes.slots + slot) * self.lanes

    def best_key(self, vector: Expr, slot: Expr) -> Expr:
        return self.best_keys.load(self.slot_at(vector, slot), self.lanes)

    def reset(self) -> None:
        with loop(0, self.sizes.vectors * self.sizes.slots) as index:
            self.best_keys.store(index * self.lanes, splat(NO_KEY, self.lanes))
            self.best_ids.store(index * self.lanes, splat(0, self.lanes))

    def start_chunk(self) -> None:
        with loop(0, self.sizes.vectors * self.sizes.groups) as index:
            self.minima.store(index * self.lanes, splat(NO_KEY, self.lanes))

    def absorb(self, vector: Expr, first_id: Expr, count: Expr, widen: Callable[[Expr], Expr]) -> None:
        """Takes in each candidate whose key is at most `widen` of a bound on the k-th key."""
        words = let(quotient(count + WORD - 1, WORD))
        with loop(count, words * WORD) as candidate:
            self.keys.store(self.key_at(vector, candidate), splat(NO_KEY, self.lanes))
        bound = least(self._bound(vector), self.best_key(vector, self.sizes.k - 1))
        # An equal key never displaces an earlier one, so any number of ties is passed over here.
        limit = let(least(widen(bound), self.best_key(vector, self.sizes.slots - 1) - 1))
        self._drain(vector, first_id, self._mark(vector, words, limit))

    def _bound(self, vector: Expr) -> Expr:
        """Each share of the groups answers for its share of k: less work than the exact rank, and nearly as tight."""
        lanes, needed = self.lanes, self.sizes.k + self.sizes.spare_groups
        shares = max(2, 1 << ((needed - 1) // _MOST_RANKED).bit_length())
        rank, members = -(-needed // shares), self.sizes.groups // shares
        if rank > members:
            return splat(NO_KEY, lanes)
        bound = Register(splat(0, lanes))
        with loop(0, shares) as share:
            # In memory, LLVM would merge these into one vector of an odd length, and then work lane by lane.
            ordered = [Register(splat(NO_KEY, lanes)) for _ in range(rank)]
            with loop(0, members) as member:
                carried = Register(self.minima.load(self.group_at(vector, shares * member + share), lanes))
                for slot in ordered:
                    held = let(slot.value)
                    slot.value = least(held, carried.value)
                    carried.value = greatest(held, carried.value)
            bound.value = greatest(bound.value, ordered[-1].value)
        return bound.value

    def _mark(self, vector: Expr, words: Expr, limit: Expr) -> Register:
        """Sets a bit for each candidate within the limit, and gives a word with a bit for each word that has any."""
        lanes, zero = self.lanes, splat(0, self.lanes)
        occupied = Register(zero)
        with loop(0, words) as index:
            start = let(self.key_at(vector, index * WORD))
            flags = [
                select(self.keys.load(start + bit * lanes, lanes) <= limit, splat(_bit(bit), lanes), zero)
                for bit in range(WORD)
            ]
            word = let(tree(lambda a, b: a | b, flags))
            self._words.store(index * lanes, word)
            occupied.value |= select(differs(word, 0), splat(1 << index, lanes), zero)
        self._words.store(WORD * lanes, zero)  # what a finished lane reads
        return occupied

    def _drain(self, vector: Expr, first_id: Expr, occupied: Register) -> None:
        """Every lane takes its next marked candidate at once, in index order, with no branch on the data."""
        lanes, lane = self.lanes, ramp(0, self.lanes)
        self._filled = Register(select(equal(first_id, 0), splat(0, 1), splat(self.sizes.slots, 1)))
        word, word_index = Register(splat(0, lanes)), Register(splat(0, lanes))
        with repeat_while(any_lane(differs(occupied.value | word.value, 0))):
            spent, next_index = let(equal(word.value, 0)), let(trailing_zeros(occupied.value))
            word.value = select(spent, self._words.gather(next_index * lanes + lane), word.value)
            word_index.value = select(spent, next_index, word_index.value)
            occupied.value = select(spent, _without_lowest_bit(occupied.value), occupied.value)
            candidate = let(word_index.value * WORD + trailing_zeros(word.value))
            # Rounding can take a filtered distance below zero, where the integer order is reversed.
            key = greatest(self.keys.gather(self.key_at(vector, 0) + candidate * lanes + lane), splat(0, lanes))
            self._insert(
                vector, let(select(differs(word.value, 0), key, splat(NO_KEY, lanes))), let(candidate + first_id)
            )
            word.value = _without_lowest_bit(word.value)

    def _insert(self, vector: Expr, key: Expr, identifier: Expr) -> None:
        lanes = self.lanes
        carried_key, carried_id = Register(key), Register(identifier)
        # A loop, since LLVM would hold an unrolled list in registers, and spill most of them.
        self._filled.value = least(self._filled.value + 1, self.sizes.slots)
        with loop(0, self._filled.value) as slot:
            at = self.slot_at(vector, slot)
            held_key, held_id = let(self.best_keys.load(at, lanes)), let(self.best_ids.load(at, lanes))
            shifts = let(key < held_key)  # the newcomer's key, not the carried one, so that ties keep their order
            self.best_keys.store(at, least(held_key, carried_key.value))
            self.best_ids.store(at, select(shifts, carried_id.value, held_id))
            carried_key.value = greatest(held_key, key)
            carried_id.value = select(shifts, held_id, identifier)


def _bit(position: int) -> int:
    return 1 << position if position < WORD - 1 else -(1 << position)


def _without_lowest_bit(word: Expr) -> Expr:
    # Saturating, because TVM tells LLVM that no subtraction wraps.
    return word & intrinsic("usub.sat", word, splat(1, lanes_of(word)))
