"""Seeded models with offsets, gains, masks and state. A program that is written is right, and few are refused.

`python tests/random_models_test.py FIRST_SEED SECONDS` goes on for longer.
"""

import copy
import random
import sys
import time
import warnings
from itertools import count

import torch
from torch import nn

import arm

TARGETS = ("ethos-u55-128", "ethos-u85-256", "cortex-m55")
MIN_DB, MAX_REFUSED = 10, 1 / 20
STEPS = 8


class Model(nn.Module):
    """Reads some steps of several sensors, pools them, may remember, and gives a few quantities."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        sensors, width, self.quantities = pick([3, 6, 12]), pick([8, 16, 24]), pick([1, 2, 5])
        self.units_in, self.units_out = (pick(["plain", "gains", "offsets", "both"]) for _ in range(2))
        self.mask = pick([None, None, "mean", "attention", "maximum"])
        self.memory = pick([None, None, None, "average", "delay", "cell", "count"])
        self.is_mask_seen, self.decay = pick([False, True]), pick([0.5, 0.9, 0.99])
        self.mask_type = pick([torch.bool, torch.float32])
        for side, units, size in (("in", self.units_in, sensors), ("out", self.units_out, self.quantities)):
            gain = 10 ** (4 * torch.rand(size) - 2) if units in ("gains", "both") else torch.ones(size)
            offset = gain * torch.randn(size) * 10 ** (2.5 * torch.rand(size)) * (units in ("offsets", "both"))
            self.register_buffer(f"gain_{side}", gain)
            self.register_buffer(f"offset_{side}", offset)
        activation = pick([nn.ReLU(), nn.Tanh(), nn.GELU(), nn.LayerNorm(width)])
        self.encode = nn.Sequential(nn.Linear(sensors, width), activation, nn.Linear(width, width))
        self.score, self.cell, self.head = (
            nn.Linear(width, 1),
            nn.GRUCell(width, width),
            nn.Linear(width, self.quantities),
        )
        self.register_buffer("state", torch.zeros(1, width))
        self.register_buffer("calls", torch.zeros(1))
        self.requires_grad_(False).eval()

    def forward(self, x, mask=None):
        h = self.encode((x - self.offset_in) / self.gain_in)
        return self.head(self.remembered(self.pooled(h, mask))) * self.gain_out + self.offset_out

    def pooled(self, h, mask):
        if self.mask == "mean":
            return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        if self.mask == "attention":
            return (self.score(h).masked_fill(mask[..., None] == 0, -torch.inf).softmax(1) * h).sum(1)
        return h.masked_fill(mask[..., None] == 0, -1e9).amax(1) if self.mask else h.mean(1)

    def remembered(self, h):
        if self.memory == "average":
            return h - self.state.mul_(self.decay).add_(h * (1 - self.decay))
        if self.memory == "delay":
            before = self.state.clone()
            return self.state.copy_(h) + before
        if self.memory == "cell":
            return self.state.copy_(self.cell(h, self.state))
        return h + self.state.add_(h) / self.calls.add_(1) if self.memory else h

    def samples(self, number, hides):
        for _ in range(number):
            x = self.offset_in + self.gain_in * torch.randn(1, STEPS, len(self.gain_in))
            mask = torch.arange(STEPS) < torch.randint(2 if hides else STEPS, STEPS + 1, (1, 1))
            yield (x, mask.to(self.mask_type)) if self.mask else (x,)


def fresh_db(seed):
    """Of the worst quantity about its own mean, or None if the model is refused."""
    model = Model(seed)
    data = list(model.samples(32, model.is_mask_seen))
    try:
        with warnings.catch_warnings(action="ignore"):
            result = arm.compile(copy.deepcopy(model), data[0], TARGETS[seed % len(TARGETS)], calibration_data=data)
    except arm.CheckError:
        return None
    session, fresh = arm.Session(result), list(model.samples(300 if model.memory else 48, hides=True))
    wanted, got = (torch.cat([run(*each) for each in fresh]).double() for run in (model, lambda *x: session.run(*x)[0]))
    return (10 * (wanted.var(0) / (wanted - got).square().mean(0)).log10()).min().item()


def holds(figures):
    written = [each for each in figures.values() if each is not None]
    return min(written) >= MIN_DB and len(figures) - len(written) <= MAX_REFUSED * len(figures)


def test_a_program_that_is_written_is_right():
    figures = {seed: fresh_db(seed) for seed in range(20)}
    assert holds(figures), figures


def main(first, seconds):
    torch.set_num_threads(1)
    end, figures = time.monotonic() + seconds, {}
    for seed in count(first):
        figures[seed] = figure = fresh_db(seed)
        if figure is None or figure < MIN_DB:
            print(f"seed {seed}: {'refused' if figure is None else f'{figure:.1f} dB'}", flush=True)
        if time.monotonic() > end:
            break
    written = sorted(each for each in figures.values() if each is not None)
    least, median = written[0], written[len(written) // 2]
    print(f"{len(written)} of {len(figures)} are written. The least has {least:.1f} dB, and the median {median:.1f}.")
    return not holds(figures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
