"""Random programs give eager's answers. `--random-graphs` and `--random-seed` say how many, and which."""

import pytest
import torch

import cupola
from cupola.accuracy import assert_matches
from random_graphs import random_graph
from small_models import compiled, module_of

GRAPHS_IN_AN_ENGINE = 20
# Each engine in turn has these dynamic lengths. The first value of each is the one that it is exported at.
SIZES = [[(7,), (10,)], [(5, 2, 19), (7, 9, 3)], [(3,), (32,)], [(5, 1, 8), (7, 18, 1)]]


def pytest_generate_tests(metafunc):
    first, count = (metafunc.config.getoption(name) for name in ("random_seed", "random_graphs"))
    if "first_seed" in metafunc.fixturenames:
        metafunc.parametrize("first_seed", range(first, first + count, GRAPHS_IN_AN_ENGINE))


class Together(torch.nn.Module):
    """Several graphs side by side, since each export has a cost of its own."""

    def __init__(self, graphs):
        super().__init__()
        self.run = lambda number, inputs, constants: graphs[number].run(inputs, constants)  # not copied with the module
        self.outputs = [graph.outputs for graph in graphs]
        self.constants = torch.nn.ModuleList(torch.nn.Module() for _ in graphs)
        for holder, graph in zip(self.constants, graphs, strict=True):
            for name, tensor in graph.constants.items():
                holder.register_buffer(name, tensor)
        self.eval()

    def forward(self, inputs):
        names = [self.run(i, inputs[i], dict(holder._buffers)) for i, holder in enumerate(self.constants)]
        return [[values[name] for name in outputs] for values, outputs in zip(names, self.outputs, strict=True)]


def example(tensors, dynamic, device):
    lengths = list(zip(*(tensor.shape for tensor in tensors), strict=True))
    shared = {axis: f"n{dynamic.index(length)}" for axis, length in enumerate(lengths) if len(set(length)) > 1}
    if not shared:
        return tensors[0].to(device, copy=True)
    low, high = ([pick(length) for length in lengths] for pick in (min, max))
    shapes = {"min_shape": low, "opt_shape": list(tensors[0].shape), "max_shape": high}
    return cupola.Input(**shapes, dtype=tensors[0].dtype, shared_dims=shared)


def differences(graph, case, actual):
    for name, tensor in actual.items():
        expected, tensor = graph.values[name][case], tensor.cpu()
        if (tensor.dtype, tensor.shape) != (expected.dtype, expected.shape):
            yield f"{name} is {tensor.dtype} {tensor.shape}, not {expected.dtype} {expected.shape}"
        elif not ((tensor.double() - expected.double()).abs() <= graph.slack[name]).all():
            yield f"in case {case}, {name} is out by {(tensor.double() - expected.double()).abs().max()}"


def faults(graphs, dynamic, device, fixed):
    """`graphs` are by seed. An error is narrowed down to the graphs that raise it.

    A graph that torch.export cannot capture for the whole range is compiled at one size instead, and added to `fixed`.
    """
    cases = 1 if graphs.keys() <= fixed else len(dynamic[0])
    seeds, members = list(graphs), list(graphs.values())
    found = []
    try:
        examples = [
            {name: example(given[:cases], dynamic, device) for name, given in g.inputs.items()} for g in members
        ]
        model = Together(members).to(device)
        fast = cupola.compile(model, arg_inputs=[examples], device=device, check=False, require_full_compilation=True)
        for case in range(cases):
            inputs = [{name: given[case].to(device, copy=True) for name, given in g.inputs.items()} for g in members]
            for seed, graph, written, results in zip(seeds, members, inputs, fast(inputs), strict=True):
                actual = written | dict(zip(graph.outputs, results, strict=True))
                found += [f"seed {seed}: {fault}\n{graph}" for fault in differences(graph, case, actual)][:1]
    except cupola.CupolaError as error:
        # Export's own conditions name the sizes as L['inputs'][...].
        if len(graphs) == 1 and cases > 1 and "L['inputs']" in str(error):
            fixed.update(graphs)
            return faults(graphs, dynamic, device, fixed)
        if len(graphs) == 1:
            return [f"seed {seeds[0]}: {error}\n{members[0]}"]
        for half in (seeds[::2], seeds[1::2]):
            found += faults({seed: graphs[seed] for seed in half}, dynamic, device, fixed)
        # Graphs that each branch on a size may be refused together. Each has just been checked by itself.
        clash = "Exporting it again failed" in str(error)
        return found if found or clash or fixed & set(seeds) else [f"seeds {seeds}, only together: {error}"]
    return found


def test_random_graphs(device, first_seed, record_property):
    dynamic = SIZES[first_seed // GRAPHS_IN_AN_ENGINE % len(SIZES)]
    seeds = range(first_seed, first_seed + GRAPHS_IN_AN_ENGINE)
    fixed = set()
    found = faults({seed: random_graph(seed, dynamic) for seed in seeds}, dynamic, device, fixed)
    record_property("at_one_size", len(fixed))
    if found:
        pytest.fail("\n\n".join(found), pytrace=False)
    assert len(fixed) < GRAPHS_IN_AN_ENGINE / 2, "too few graphs kept their dynamic sizes"


def test_a_permuted_example_decides_whether_a_reshape_copies(device):
    def function(x):
        flat = x.flatten()
        x.neg_()
        return flat + 1

    x = torch.arange(6.0, device=device).view(2, 3).t()
    assert compiled(function, x)(x).tolist() == [1, 4, 2, 5, 3, 6]


def test_a_copy_that_is_overwritten_keeps_the_values_from_before_a_write_to_its_source(device):
    def function(x, rows):
        copy = x.repeat_interleave(4, -1)
        x.select(1, 1).zero_()
        return copy.index_fill_(0, rows, 3)

    x, rows = torch.rand(7, 5, device=device) + 1, torch.tensor([1, 0], device=device)
    assert torch.equal(compiled(function, x, rows)(x.clone(), rows), function(x, rows))


def test_slices_whose_bounds_may_pass_a_dynamic_size_can_be_copied(device):
    def function(x):
        y = torch.zeros_like(x)
        y[:, 1:-1].copy_(x[:, 1:-1])
        return y[:, :2].copy_(x[:, -2:]), y

    spec = cupola.Input(min_shape=(3, 4), opt_shape=(3, 6), max_shape=(3, 20))
    fast = cupola.compile(module_of(function), inputs=[spec], device=device, require_full_compilation=True)
    assert_matches(fast, function, torch.randn(3, 11, device=device))
