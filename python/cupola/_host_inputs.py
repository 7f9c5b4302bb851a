"""What a model on a GPU takes from the CPU or leaves there, such as a scalar timestep or a list of lengths."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from cupola._errors import InvalidArgumentError

Run = Callable[[tuple[torch.Tensor, ...]], list[torch.Tensor]]


def uses_a_gpu(program: ExportedProgram) -> bool:
    return not all(getattr(node.meta.get("val"), "is_cpu", True) for node in program.graph.nodes)


def names_left_there(program: ExportedProgram) -> set[str]:
    """Of the export's tensors."""
    nodes = program.graph.nodes if uses_a_gpu(program) else []
    return {node.name for node in nodes if getattr(node.meta.get("val"), "is_cpu", False)}


def of(program: ExportedProgram) -> frozenset[int]:
    """Their positions among the export's tensor inputs."""
    if not uses_a_gpu(program):
        return frozenset()
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    given = [node.meta.get("val") for spec, node in pairs if spec.kind == InputKind.USER_INPUT]
    return among([value for value in given if isinstance(value, torch.Tensor)])


def among(values: Sequence[Any]) -> frozenset[int]:
    return frozenset(index for index, value in enumerate(values) if isinstance(value, torch.Tensor) and value.is_cpu)


def moved(tensors: Sequence[Any], positions: Collection[int], device: torch.device) -> tuple[torch.Tensor, ...]:
    """All else is left as it is, for the engine to take or refuse."""
    strays = among(tensors).intersection(positions)
    return tuple(tensor.to(device) if index in strays else tensor for index, tensor in enumerate(tensors))


def accepting(run: Run, positions: Collection[int], device: torch.device, ports: Sequence[Mapping[str, Any]]) -> Run:
    """`run`, which takes these ports on `device`, for callers who have some of them on the CPU."""
    if not positions or device.type == "cpu":
        return run
    written = {index: ports[index]["name"] for index in positions if ports[index]["written"]}

    def run_on_copies(tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        used = moved(tensors, positions, device)
        changed = [index for index in written if used[index] is not tensors[index]]
        for index in changed:
            # The copies would be apart, and so would not see each other's writes.
            storage = tensors[index].untyped_storage()._cdata
            if sum(tensors[other].untyped_storage()._cdata == storage for other in among(tensors)) > 1:
                raise InvalidArgumentError(
                    f"input '{written[index]}': the model writes to it, so it cannot share memory with another input"
                )
        outputs = run(used)
        for index in changed:
            tensors[index].detach().copy_(used[index])
        return outputs

    return run_on_copies
