"""Two interleaved spirals, and a network of one hidden layer that learns to tell them apart, in plain Python."""

import json
import math
import random
from pathlib import Path


def make_data(seed, size=600):
    """Points as [x, y, label], split into "train" and "test"."""
    rng = random.Random(seed)
    points = []
    for index in range(size):
        label, radius = index % 2, rng.uniform(0.3, 3)
        angle = 2 * radius + math.pi * label
        noise = rng.gauss(0, 0.15), rng.gauss(0, 0.15)
        points.append([radius * math.cos(angle) + noise[0], radius * math.sin(angle) + noise[1], label])
    return {"train": points[size // 3 :], "test": points[: size // 3]}


def load_data(path):
    return json.loads(Path(path).read_text()) if path else make_data(seed=0)


def new_model(width, seed):
    """One [x weight, y weight, bias, output weight] for each hidden unit."""
    rng = random.Random(seed)
    return [[rng.gauss(0, 1), rng.gauss(0, 1), rng.gauss(0, 1), 0.0] for _ in range(width)]


def forward(model, x, y):
    """The hidden activations, and the probability of label 1."""
    hidden = [math.tanh(wx * x + wy * y + bias) for wx, wy, bias, _ in model]
    logit = sum(unit[3] * activation for unit, activation in zip(model, hidden))
    return hidden, (1 + math.tanh(logit / 2)) / 2


def train_epoch(model, points, rate):
    """One pass of stochastic gradient descent, in place. Returns the mean cross-entropy."""
    loss = 0.0
    for x, y, label in points:
        hidden, probability = forward(model, x, y)
        loss -= math.log(max(probability if label else 1 - probability, 1e-9))
        step = rate * (label - probability)
        for unit, activation in zip(model, hidden):
            inner = step * unit[3] * (1 - activation**2)
            unit[0] += inner * x
            unit[1] += inner * y
            unit[2] += inner
            unit[3] += step * activation
    return loss / len(points)


def accuracy(models, points):
    """The share of points that the models' mean prediction gets right."""
    votes = (sum(forward(model, x, y)[1] for model in models) / len(models) for x, y, _ in points)
    return sum(round(vote) == label for vote, (_, _, label) in zip(votes, points)) / len(points)
