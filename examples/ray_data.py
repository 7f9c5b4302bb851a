"""Runs a compiled model over a data set with Ray Data.

python examples/ray_data.py
"""

from typing import Any

import torch
from ray_local import FEATURES, LARGEST_BATCH, compile_for_batches, local_cluster, make_model

import cupola


def score(model: cupola.CompiledModule, dataset: Any, workers: int = 1) -> Any:
    """Adds the column "scores" to a data set that has the column "features"."""
    import ray

    class Scorer:
        def __init__(self, stored: Any) -> None:
            self.model = ray.get(stored)  # unpickled once in each worker, onto the device that it has

        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            scores = self.model(torch.tensor(batch["features"], device=self.model.device))
            return batch | {"scores": scores.cpu().numpy()}

    return dataset.map_batches(
        Scorer,
        fn_constructor_args=(ray.put(model),),
        batch_size=LARGEST_BATCH,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_gpus=min(1, ray.cluster_resources().get("GPU", 0) / workers),
    )


def score_rows(model: cupola.CompiledModule, rows: torch.Tensor) -> torch.Tensor:
    import ray.data

    dataset = ray.data.from_items(
        [{"id": i, "features": row} for i, row in enumerate(rows.numpy())], override_num_blocks=4
    )
    results = sorted(score(model, dataset).take_all(), key=lambda result: result["id"])
    return torch.stack([torch.tensor(result["scores"]) for result in results])


def main() -> None:
    model, rows = make_model(), torch.randn(1000, FEATURES)
    expected = model(rows)
    with local_cluster(cpus=2):
        scores = score_rows(compile_for_batches(model), rows)
    print(f"{len(scores)} rows; error {(scores - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
