"""Seeded random programs of views, copies, writes, reductions and mixed types, against eager.

Every value is a small whole number, so results are exact in each type. CUPOLA_RANDOM_PROGRAMS sets how many run.
"""

import os
import random

import pytest
import torch

import cupola

PROGRAMS = int(os.environ.get("CUPOLA_RANDOM_PROGRAMS", "60"))
PER_ENGINE = 20
STEPS = 10

# {a} and {b} are earlier tensors, {d} and {e} are axes of {a}, and {n} is a small number.
TEMPLATES = [
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, 0)",
    "{a}.reshape(-1)",
    "{a}.reshape(-1, 2)",
    "{a}.flatten({d})",
    "{a}.unflatten({d}, (2, -1))",
    "{a}.unsqueeze({d})",
    "{a}.select({d}, -1)",
    "{a}.narrow({d}, 1, 2)",
    "{a}[..., 1::2]",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.flip({d})",
    "{a}.roll({n}, {d})",
    "{a}.to(torch.float32)",
    "{a}.to(torch.int32)",
    "torch.cat([{a}, {b}], {d})",
    "{a} + {b}",
    "{a} * {n}",
    "torch.where({a} > {n}, {a}, {b})",
    "{a}.sum({d}, keepdim=True)",
    "{a} - {a}.amax({d}, keepdim=True)",
    "{a}.cumsum({d})",
    "{a}.sort({d}).values",
    "{a}.add_({n})",
    "{a}.neg_()",
    "{a}.clamp_(max={n})",
    "{a}.copy_({b}.clone())",
    "{a}.sub_({b}.clone())",
    "{a}.masked_fill_({b} > 0, {n})",
    "{a}.select({d}, 0).fill_({n})",
]


def make_inputs(rows, device):
    values = torch.randint(-4, 5, (2, rows, 4, 6), device=device)
    return [values[0].float(), values[1].clone()]


def evaluate(step, tensors):
    return eval(step, {"torch": torch, "t": tensors})


def random_program(seed):
    chance, tensors, steps = random.Random(seed), make_inputs(6, "cpu"), []
    while len(steps) < STEPS:
        a, b = (max(chance.choices(range(len(tensors)), k=2)) for _ in range(2))
        d, e = (chance.randrange(max(tensors[a].dim(), 1)) for _ in range(2))
        step = chance.choice(TEMPLATES).format(a=f"t[{a}]", b=f"t[{b}]", d=d, e=e, n=chance.randint(-2, 3))
        try:
            tensors.append(evaluate(step, tensors))
        except (RuntimeError, IndexError, ValueError):
            continue  # the step does not fit these tensors
        steps.append(step)
    return steps


class Programs(torch.nn.Module):
    def __init__(self, programs):
        super().__init__()
        self.programs = programs

    def forward(self, inputs):
        results = [list(tensors) for tensors in inputs]
        for steps, tensors in zip(self.programs, results, strict=True):
            for step in steps:
                tensors.append(evaluate(step, tensors))
        return results


@pytest.mark.parametrize("first", range(0, PROGRAMS, PER_ENGINE))
def test_random_programs(device, first):
    model = Programs([random_program(seed) for seed in range(first, first + PER_ENGINE)]).eval()
    ours = [make_inputs(6, device) for _ in model.programs]
    eager = [[tensor.clone() for tensor in tensors] for tensors in ours]
    # Every third engine has dynamic sizes, as far as the export allows them.
    shapes = [[[{0: torch.export.Dim.AUTO}] * 2] * PER_ENGINE] if first // PER_ENGINE % 3 == 2 else None
    program = torch.export.export(model, ([[t.clone() for t in tensors] for tensors in ours],), dynamic_shapes=shapes)
    results = cupola.compile(program, inputs=[ours], check=False, require_full_compilation=True)(ours)
    for steps, *pair, given, written in zip(model.programs, results, model(eager), ours, eager, strict=True):
        torch.testing.assert_close([pair[0], given], [pair[1], written], rtol=0, atol=0, msg="; ".join(steps))
