"""Makes random programs of tensor operations, as Python source, together with what eager gives for them.

A statement is drawn, run at every size, and kept if PyTorch accepts it. Values are small whole numbers, which every
type holds, so most results must be equal to eager's. Operations that round add to a value's `slack`, a bound on its
error, and such a value never reaches a comparison, a cast or an index.
"""

import dataclasses
import itertools
import random
import re

import torch
import torch.nn.functional as F

FLOATS = [torch.float32, torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
LENGTHS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 33, 64]
LARGEST_VALUE = 255  # bfloat16 holds every whole number up to here
MOST_ELEMENTS = 20_000
MOST_SLACK = 0.25

# In a template, a is an earlier value. b broadcasts with it, c fits into it, s has its type and shape, and m is a mask.
# d and e are axes of a, and i holds positions along d. w is a constant whose rows are as long as a's last axis.
# Each entry gives the factor by which it can multiply its operands' error; None needs exact operands.
GROWS = "by the number and size of its terms"
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.permute({order})",
    "{a}.movedim({d}, {e})",
    "{a}.unsqueeze({d})",
    "{a}.select({d}, {position})",
    "{a}[{before}{range}]",
    "{a}[{before}{range}]",
    "{a}.flatten({d}, {e})",
    "{a}.reshape(-1)",
    "{a}.unflatten({d}, (-1, {small}))",
    "{a}.unflatten({d}, ({small}, -1))",
    "{a}.reshape({a}.shape[::-1])",
    "{a}.unsqueeze(0).expand({small}, *{a}.shape)",
    "{a}.diagonal({shift}, {d}, {e})",
    "{a}.unfold({d}, {small}, {step})",
    "{a}.chunk(2, {d})[{bit}]",
]
MOVES = [
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.flip({d})",
    "{a}.roll({shift}, {d})",
    "{a}.repeat_interleave({small}, {d})",
    "{a}.repeat({repeats})",
    "{a}.tril({shift})",
    "torch.cat([{a}, {s}], {d})",
    "torch.cat([{s}, {a}[{before}{range}], {a}], {d})",
    "torch.stack([{a}, {s}], {d})",
    "F.pad({a}, ({shift}, {step}), value=1)",
    "F.pad({a}, (1, 0, {step}, {shift}))",
    "{a}.index_select({d}, {i})",
    "{a}[{before}{i} - 1]",
    "{a}.gather({d}, {s}.long().remainder({a}.size({d})))",
]
POINTWISE = [
    *("{a} + {b}", "{b} - {a}", "{a} + {number}", "{number} - {a}", "-{a}", "{a}.abs()", "{a}.relu()"),
    *("torch.maximum({a}, {b})", "torch.minimum({a}, {b})", "{a}.clamp(-1, 2)", "torch.where({m}, {a}, {b})"),
    *("{a}.masked_fill({m}, {number})", "{a} + {a}.size({d})", "{a} + torch.arange({a}.size(-1), device={a}.device)"),
    *("{a} - {a}.amax({d}, keepdim=True)", "{a}.amax({d})", "{a}.amin(({d}, {e}), keepdim=True)", "{a}.max()"),
]
PRODUCTS = ["{a} * {b}", "{a} * {number}", "{a} * {a}", "torch.addcmul({a}, {b}, {c})", "{a} * {w}[0] + {w}[-1]"]
SUMS = [
    *("{a}.sum({d})", "{a}.sum({d}, keepdim=True)", "{a}.sum(({d}, {e}))", "{a}.sum()", "{a}.cumsum({d})"),
    *(
        "{a} - {a}.sum({d}, keepdim=True)",
        "({a} * {b}).sum({d})",
        "{a}.index_add({d}, {i}, {s}.index_select({d}, {i}))",
    ),
]
MATRICES = [
    *("F.linear({a}, {w})", "F.linear({a}, {w}, {w}[:, 0])", "{a} @ {w}.t()", "F.linear({a} * 2, {w}) * {number}"),
    *("{a} @ {s}.transpose(-1, -2)", "{a}.transpose(-1, -2) @ {s}", "{w} @ {a}.transpose(-1, -2)", "{a} @ {w}[0]"),
    "F.linear({a}, {w}).relu() * F.linear({a}, {w}.flip(0))",
    "F.conv1d({a}.transpose(-1, -2), {w}[:, :, None].repeat(1, 1, {small}), padding={bit}, stride={step})",
    "F.conv2d({a}.movedim(-1, -3), {w}[:, :, None, None].repeat(1, 1, 2, {small}), padding=1, stride={step})",
]
STEPPED = [
    *(
        "{a} < {b}",
        "{a} == {b}",
        "{a} >= {number}",
        "{a} & {b}",
        "{a} ^ {b}",
        "~{a}",
        "{a} % {small}",
        "{a} // -{small}",
    ),
    *("{a}.to({wide})", "{a}.to({wide})", "{a}.long().to({any})", "({a} * 0.5).long()", "({a} / 4).round()"),
    *("{a}.argmax({d})", "{a}.min({d}, keepdim=True)[1]", "{a}.any({d})", "({a} > 0).all({d}, keepdim=True)"),
    *("{a}.sort(dim={d}, stable=True, descending=bool({bit}))[{bit}]", "{a}.sign().prod({d})", "{a}.cummax({d})[0]"),
    "F.max_pool1d({a}, {small}, {step})",
]
# Their sizes depend on the data, so each is used up at once.
COUNTED = [
    *("{a}.masked_select({m}).sum()", "{a}[{a} > 0].cumsum(0).sum()", "({a} > {b}).nonzero().sum(0)"),
    "{a}.index_put(({s} > 0,), {s}[{s} > 0])",
]
ROUNDED = [
    *("{a}.tanh()", "{a}.sigmoid()", "F.gelu({a})", "F.silu({a})", "{a} / 3", "{a} / ({b}.abs().float() + 1)"),
    *("{a}.mean({d})", "{a}.softmax({d})", "{a}.log_softmax({d})", "{a}.var({d}, correction=0, keepdim=True)"),
    *("F.layer_norm({a}, {a}.shape[-1:], eps=1.0)", "F.linear(F.layer_norm({a}, {a}.shape[-1:], eps=1.0), {w})"),
    "({a} @ {s}.transpose(-1, -2) / 64).softmax(-1) @ {s}",
    "F.scaled_dot_product_attention({a}, {s}, {a}, scale=1 / 64, is_causal=bool({bit}))",
]
WRITES = [
    *("{a}.add_({c})", "{a}.sub_({c})", "{a}.copy_({c})", "{a}.fill_({small})", "{a}.neg_()", "{a}.clamp_(min=0)"),
    *("{a}.masked_fill_({m}, {small})", "{a}.index_fill_({d}, {i}, {small})", "{a}[{before}{range}].add_({small})"),
    *("{a}[{before}{range}].copy_({s}[{before}{range}])", "{a}.select({d}, {position}).zero_()"),
]
KINDS = [(VIEWS, 1, 7), (MOVES, 1, 3), (POINTWISE, 1, 5), (PRODUCTS, GROWS, 2), (SUMS, GROWS, 3)]
KINDS += [(MATRICES, GROWS, 5), (STEPPED, None, 3), (COUNTED, None, 0.5), (ROUNDED, None, 2), (WRITES, 1, 5)]


@dataclasses.dataclass
class Graph:
    """`values` has, for each name, one tensor for each case of sizes: as it is after the last statement."""

    inputs: dict[str, list[torch.Tensor]] = dataclasses.field(default_factory=dict)
    constants: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    statements: list[str] = dataclasses.field(default_factory=list)
    values: dict[str, list[torch.Tensor]] = dataclasses.field(default_factory=dict)
    slack: dict[str, float] = dataclasses.field(default_factory=dict)
    outputs: list[str] = dataclasses.field(default_factory=list)

    def run(self, inputs, constants):
        names = {"torch": torch, "F": F} | inputs | constants
        exec("\n".join(self.statements), names)
        return names

    def __str__(self):
        given = {name: tensors[0] for name, tensors in self.inputs.items()} | self.constants
        lines = [f"# {name}: {t.dtype} {list(t.shape)}, strides {t.stride()}" for name, t in given.items()]
        return "\n".join([*lines, *self.statements, "return " + ", ".join(self.outputs)])


def _storage(tensor):
    return tensor.untyped_storage()._cdata


def _peak(tensors):
    return max(
        float(tensor.double().abs().nan_to_num(torch.inf).max()) if tensor.numel() else 0.0 for tensor in tensors
    )


def _overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes() + 1).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


class _Draft:
    """One more statement, on a copy of the graph. A length is a tuple: its value in each case of sizes."""

    def __init__(self, graph, rng, dynamic):
        self.graph = Graph(dict(graph.inputs), dict(graph.constants), list(graph.statements), {}, dict(graph.slack))
        self.old, self.rng, self.dynamic, self.cases = graph, rng, dynamic, len(dynamic[0])
        self.operands, self.fields = [], {}
        names = list(graph.values)
        self.a = rng.choice(names[-2:] if rng.random() < 0.6 else names) if names else None
        self.shape = self.shape_of(self.a) if names else []
        self.d = rng.randrange(len(self.shape)) if self.shape else 0

    def shape_of(self, name):
        return list(zip(*(tensor.shape for tensor in self.old.values[name]), strict=True))

    def fixed(self, length):
        return (length,) * self.cases

    def add(self, shape, dtype, low=-3, high=3, constant=False):
        if any(len(set(length)) > 1 and (constant or length not in self.dynamic) for length in shape):
            raise ValueError("only an input can have a dynamic length, and only one of the given ones")
        generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        order = list(range(len(shape)))
        # An Input with a range has no example whose layout could say which reshapes of it are views.
        if self.rng.random() < 0.25 and all(len(set(length)) == 1 for length in shape):
            self.rng.shuffle(order)
        low, high = (0, 1) if dtype == torch.bool else (low if dtype.is_signed else 0, high)
        tensors = []
        for case in range(self.cases):
            sizes = [length[case] for length in shape]
            if torch.Size(sizes).numel() > MOST_ELEMENTS:
                raise ValueError("too large")
            tensors.append(torch.empty_permuted(sizes, order, dtype=dtype).random_(low, high + 1, generator=generator))
        if constant:
            name = f"w{len(self.graph.constants)}"
            self.graph.constants[name] = tensors[0]
        else:
            name = f"x{len(self.graph.inputs)}"
            self.graph.inputs[name] = tensors
        self.graph.slack[name] = 0.0
        return name

    def fits(self, shape, widens):
        pairs = zip(reversed(shape), reversed(self.shape), strict=False)
        ones = [self.fixed(1)]
        agree = all(theirs in [ours, *ones] or (widens and ours in ones) for theirs, ours in pairs)
        return agree and (widens or len(shape) <= len(self.shape))

    def operand(self, key):
        rng, values = self.rng, self.old.values
        dtype = values[self.a][0].dtype
        if key == "w":
            return self.add([self.fixed(rng.choice(LENGTHS)), self.shape[-1]], dtype, -1, 1, constant=True)
        if key == "i":
            top = min(self.shape[self.d]) - 1
            return self.add([self.fixed(rng.randint(1, 5))], torch.int64, 0, top, constant=rng.random() < 0.3)
        if key == "s":
            known = [name for name in values if self.shape_of(name) == self.shape and values[name][0].dtype == dtype]
            return rng.choice(known) if rng.random() < 0.6 else self.add(self.shape, dtype)
        known = [name for name in values if name != self.a and self.fits(self.shape_of(name), key == "b")]
        known = [name for name in known if key != "m" or values[name][0].dtype == torch.bool]
        if known and rng.random() < 0.6:
            return rng.choice(known)
        shape = [length if rng.random() < 0.7 else self.fixed(1) for length in self.shape]
        dtype = torch.bool if key == "m" else rng.choice([dtype, rng.choice(DTYPES)])
        return self.add(shape[rng.choice([0, 0, 1, 2]) :], dtype, constant=rng.random() < 0.3)

    def field(self, key):
        rng, rank = self.rng, len(self.shape)
        if key == "a" or key in "bcsmiw":
            self.operands.append(self.a if key == "a" else self.operand(key))
            return self.operands[-1]
        return {
            "d": lambda: self.d - rng.choice([0, rank]),
            "e": lambda: rng.randrange(rank),
            "before": lambda: ":, " * self.d,
            "order": lambda: rng.sample(range(rank), rank),
            "repeats": lambda: [rng.choice([1, 1, 2]) for _ in range(rank)],
            "range": lambda: rng.choice(["1:", ":-1", "::2", "1::3", ":2", "-2:", "1:-1", ":1"]),
            "position": lambda: rng.choice([0, 1, -1]),
            "number": lambda: rng.choice([-2, -1, 0, 1, 2, 3, 1.0, -3.0]),
            "shift": lambda: rng.randint(-2, 2),
            "small": lambda: rng.randint(2, 4),
            "step": lambda: rng.randint(1, 2),
            "bit": lambda: rng.randint(0, 1),
            "wide": lambda: rng.choice([*FLOATS, torch.int64, torch.int32, torch.bool]),
            "any": lambda: rng.choice(DTYPES),
        }[key]()

    def __getitem__(self, key):
        if key not in self.fields:
            self.fields[key] = self.field(key)
        return self.fields[key]

    def evaluate(self):
        graph = self.graph
        names = [*graph.inputs, *(f"v{i}" for i in range(len(graph.statements)))]
        cases = []
        for case in range(self.cases):
            cases.append(
                graph.run({name: given[case].clone() for name, given in graph.inputs.items()}, graph.constants)
            )
        graph.values = {name: [case[name] for case in cases] for name in sorted(names, key=self.age)}

    def age(self, name):
        return [*self.old.values, name].index(name) + name.startswith("v") / 2

    def add_input(self):
        rng = self.rng
        lengths = [
            rng.choice(self.dynamic) if rng.random() < 0.4 else self.fixed(rng.choice(LENGTHS)) for _ in range(4)
        ]
        self.add(lengths[: rng.choice([1, 2, 2, 3, 3, 3, 4])], rng.choice(DTYPES))
        self.evaluate()
        return True

    def add_statement(self):
        """False where the result is not defined, or not well enough to be compared."""
        graph, rng = self.graph, self.rng
        templates, gain, _ = rng.choices(KINDS, [weight for *_, weight in KINDS])[0]
        name = f"v{len(graph.statements)}"
        graph.statements.append(f"{name} = {rng.choice(templates).format_map(self)}")
        if templates is WRITES and not self.may_write():
            return False
        if "> 0]" in graph.statements[-1] and not self.shape:  # torch.export cannot index by a mask with no axes
            return False
        self.evaluate()
        result = graph.values[name]
        sharing = [
            {other for other, tensors in graph.values.items() if _storage(tensors[case]) == _storage(result[case])}
            for case in range(self.cases)
        ]
        # PyTorch does not say when a reshape copies, so no program may depend on it.
        if any(names != sharing[0] for names in sharing) or any(tensor.dim() != result[0].dim() for tensor in result):
            return False
        if not 0 < result[0].numel() <= max(map(torch.numel, result)) <= MOST_ELEMENTS or result[0].dim() > 5:
            return False

        operands = [graph.values.get(operand) or [graph.constants[operand]] for operand in self.operands]
        peak = max(1.0, *map(_peak, [result, *operands]))
        slack = sum(graph.slack[operand] for operand in self.operands)
        if not peak <= LARGEST_VALUE or (slack and (gain is None or "remainder" in graph.statements[-1])):
            return False
        if slack and not result[0].is_floating_point():
            return False
        if gain is GROWS:
            slack *= 2 * peak * (max(map(torch.numel, graph.values[self.a])) if templates is not PRODUCTS else 1)
        if (slack and templates not in (VIEWS, MOVES)) or templates is ROUNDED:
            types = [tensors[0].dtype for tensors in [result, *operands] if tensors[0].is_floating_point()]
            slack += max(4 * torch.finfo(dtype).eps + (2e-5 if dtype.itemsize < 8 else 1e-12) for dtype in types) * peak
        graph.slack |= {other: max(slack, graph.slack.get(other, 0.0)) for other in sharing[0]}
        return slack <= MOST_SLACK

    def may_write(self):
        target = self.old.values[self.a]
        others = [self.old.values[name][0] for name in self.operands[1:] if name in self.old.values]
        # A float outside an integer type's range has no defined conversion.
        narrows = (
            target[0].element_size() == 1 and target[0].dtype != torch.bool and "copy_" in self.graph.statements[-1]
        )
        return (
            not narrows and not any(map(_overlaps_itself, target)) and _storage(target[0]) not in map(_storage, others)
        )


def random_graph(seed, dynamic):
    """`dynamic` has, for each dynamic length, its value in each case."""
    rng, graph = random.Random(seed), Graph()
    wanted = rng.randint(4, 12)
    while len(graph.statements) < wanted:
        draft = _Draft(graph, rng, dynamic)
        try:
            kept = draft.add_statement() if graph.inputs and rng.random() > 0.01 else draft.add_input()
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        graph = draft.graph if kept else graph
    results = [name for name in graph.values if name not in graph.inputs]
    words = set(itertools.chain(*(re.findall(r"v\d+", line.partition("=")[2]) for line in graph.statements)))
    graph.outputs = [name for name in results if name not in words or rng.random() < 0.1]
    return graph
