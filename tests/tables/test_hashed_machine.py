"""The hashed table against a model made of plain dictionaries."""

import copy
import io
from collections import Counter

import pytest
import torch
from helpers import T
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from mirrors import Mirror, fresh_copy
from torch.testing import assert_close

import fused_pool as fp

IDS = st.sampled_from([*range(-2, 7), 2**32, 2**63 - 1, -(2**63)])
BATCHES = st.lists(st.lists(IDS, max_size=3), max_size=3)
DIM, PADDING, LR, START = 3, -1, 0.5, 0.25


def first_vector(raw_id):
    table = fp.HashedEmbeddingBag(1, DIM, seed=7, dtype=torch.float64)
    return table(T([[raw_id]]))[0].detach()


class Tenancy:
    """One stay of one id. Whatever is pending for it dies with it."""

    def __init__(self, vector):
        self.vector, self.squares, self.grad, self.age = vector, START, None, 0


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 6),
        admit_after=st.sampled_from([1, 1, 2, 3]),
        sparse=st.booleans(),
        ours=st.booleans(),
        defer=st.booleans(),
    )
    def start(self, capacity, admit_after, sparse, ours, defer):
        self.options, self.ours = {"admit_after": admit_after, "sparse": sparse}, ours
        self.settings, self.is_frozen = {"defer": defer} if ours else {}, False
        self.build(capacity)
        self.residents = {}  # the least recently used first
        self.waiting, self.counts, self.pending = Counter(), Counter(), []

    def build(self, capacity, seed=7):
        options = {"padding_idx": PADDING, "seed": seed, "dtype": torch.float64, **self.options}
        self.table = fp.HashedEmbeddingBag(capacity, DIM, shrink_on_load=True, **options)
        self.table.freeze(self.is_frozen)
        self.misses, self.mirrors = 0, {}
        self.optimizer = (fp.optim if self.ours else torch.optim).Adagrad(
            self.table.parameters(), LR, initial_accumulator_value=START, eps=0, **self.settings
        )
        if not self.ours:
            fp.optim.track_evictions(self.optimizer)

    def evict(self, ids):
        for raw_id in ids:
            del self.residents[raw_id]
            self.counts["evictions"] += 1

    def insert(self, raw_id, vector):
        if len(self.residents) == self.table.capacity:
            self.evict([next(iter(self.residents))])
        self.residents[raw_id] = Tenancy(vector)
        self.counts["insertions"] += 1
        del self.waiting[raw_id]

    def admit(self, seen):
        for x in self.residents.values():
            x.age += 1
        for raw_id in [x for x in seen if x in self.residents]:
            self.residents[raw_id] = self.residents.pop(raw_id)
            self.residents[raw_id].age = 0
            self.counts["hits"] += seen.pop(raw_id)
        self.waiting += seen
        for raw_id in seen:
            if self.waiting[raw_id] >= self.options["admit_after"]:
                self.insert(raw_id, first_vector(raw_id))

    @rule(bags=BATCHES, training=st.sampled_from([True, True, False]), learnt=st.booleans())
    def look_up(self, bags, training, learnt):
        flat = [x for bag in bags for x in bag]
        ids, lengths = (T(x, dtype=torch.long) for x in (flat, list(map(len, bags))))
        weights = torch.ones(len(flat), dtype=torch.float64, requires_grad=True) if learnt else None
        seen = Counter(x for x in flat if x != PADDING)
        self.table.train(training)
        training = training and not self.is_frozen
        if training and len(seen) > self.table.capacity:
            with pytest.raises(ValueError, match=f"{len(seen)} distinct.* {self.table.capacity}"):
                self.table(ids, None, weights, lengths=lengths)
            return
        out = self.table(ids, None, weights, lengths=lengths)
        if training:
            self.admit(seen)
        else:
            self.misses += sum(n for x, n in seen.items() if x not in self.residents)
        known = [[self.residents[x] for x in bag if x in self.residents] for bag in bags]
        for vector, bag in zip(out, known, strict=True):
            assert_close(vector, sum((x.vector / len(bag) for x in bag), 0 * vector))
        if self.table.training or self.is_frozen or self.counts:  # else it may refuse backward
            self.pending.append((out, known))

    @rule(ids=st.lists(IDS, max_size=3))
    def remove(self, ids):
        known = {x for x in ids if x in self.residents}
        assert self.table.remove(ids) == len(known)
        self.evict(known)
        for raw_id in ids:
            del self.waiting[raw_id]

    @rule(batches=st.integers(0, 4))
    def expire(self, batches):
        old = [raw_id for raw_id, x in self.residents.items() if x.age >= batches]
        assert self.table.expire(batches) == len(old)
        self.evict(old)

    @rule(ids=st.lists(IDS, max_size=3, unique=True))
    def assign(self, ids):
        vectors = torch.randn(len(ids), DIM, dtype=torch.float64)
        staying = self.residents if self.is_frozen else ()
        if PADDING in ids or len({*ids, *staying}) > self.table.capacity:
            with pytest.raises(ValueError, match=r"padding|capacity|frozen"):
                self.table.assign(ids, vectors)
            return
        self.table.assign(ids, vectors)
        given = dict(zip(ids, vectors, strict=True))
        for raw_id in [x for x in ids if x in self.residents]:
            del self.residents[raw_id]
            self.residents[raw_id] = Tenancy(given.pop(raw_id))
        for raw_id, vector in given.items():
            self.insert(raw_id, vector)

    @rule(mode=st.sampled_from([True, False, False]))
    def freeze(self, mode):
        self.table.freeze(mode)
        self.is_frozen = mode

    @precondition(lambda self: self.pending)
    @rule(data=st.data())
    def backward(self, data):
        chosen = data.draw(st.sets(st.sampled_from(range(len(self.pending))), min_size=1))
        calls = [self.pending.pop(i) for i in sorted(chosen, reverse=True)]
        upstreams = [torch.randn_like(out) for out, _ in calls]
        torch.autograd.backward([out for out, _ in calls], upstreams)
        for (_, known), upstream in zip(calls, upstreams, strict=True):
            for bag, grad in zip(known, upstream, strict=True):
                for x in bag:
                    x.grad = grad / len(bag) + (0 if x.grad is None else x.grad)

    @rule(keep=st.booleans())
    def step(self, keep):
        with torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()
        for x in self.residents.values():
            if x.grad is not None:
                x.squares = x.squares + x.grad**2
                x.vector = x.vector - LR * x.grad / x.squares.sqrt()
        if not keep:
            self.optimizer.zero_grad()
            self.drop_gradients()

    def drop_gradients(self):
        for x in self.residents.values():
            x.grad = None

    @rule(growth=st.integers(-2, 1))
    def save_and_load(self, growth):
        file = io.BytesIO()
        torch.save([self.table.state_dict(), self.optimizer.state_dict()], file)
        file.seek(0)
        states = torch.load(file, weights_only=True)
        self.build(max(self.table.capacity + growth * self.ours, 1), seed=8)
        self.evict(list(self.residents)[: -self.table.capacity])
        self.table.load_state_dict(states[0])
        self.optimizer.load_state_dict(states[1])
        self.pending.clear()
        self.drop_gradients()

    @precondition(lambda self: self.ours)
    @rule()
    def deep_copy(self):
        self.optimizer.zero_grad()
        self.table, self.optimizer = copy.deepcopy((self.table, self.optimizer))
        self.misses, self.mirrors = 0, {}
        self.pending.clear()
        self.drop_gradients()

    @rule(bits=st.sampled_from([None, 8]))
    def publish(self, bits):
        if bits not in self.mirrors:
            self.mirrors[bits] = Mirror(self.table, bits)
        self.mirrors[bits].refresh()
        ids = T([[x] for x in (*self.residents, 5, 6)])
        assert torch.equal(self.mirrors[bits].served(ids), fresh_copy(self.table, bits)(ids))

    @invariant()
    def agrees(self):
        ids, vectors = self.table.resident()
        expected = {raw_id: x.vector for raw_id, x in self.residents.items()}
        assert_close(dict(zip(ids.tolist(), vectors, strict=True)), expected)
        assert len(self.table) == len(expected)
        assert all((x in self.table) == (x in expected) for x in (-1, 0, 3, 2**63 - 1))
        assert +Counter(self.table.counts()) == +self.counts
        assert self.table.misses() == self.misses
        state = self.table.state_dict()
        is_free = state["recency"] == -1
        assert state["ids"][state["recency"].argsort()[is_free.sum() :]].tolist() == [*expected]
        assert not state["ids"][is_free].any() and not state["weight"][is_free].any()


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=40)
