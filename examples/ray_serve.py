"""Serves a compiled model over HTTP with Ray Serve, which gathers concurrent requests into batches.

python examples/ray_serve.py [PORT]
"""

import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from ray_local import FEATURES, LARGEST_BATCH, compile_for_batches, local_cluster, make_model

import cupola


def listen_on_the_nodes_address_only() -> None:
    """Once a replica is made, Serve opens a port for it on every interface, and has no setting against that."""
    import ray.serve._private.replica as replica
    from ray.util import get_node_ip_address

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{get_node_ip_address()}:0")


def deploy(model: cupola.CompiledModule, port: int, replicas: int = 1) -> None:
    import ray
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import JSONResponse

    gpus = min(1, ray.cluster_resources().get("GPU", 0) / replicas)

    class Scorer:
        def __init__(self, stored: Any) -> None:
            listen_on_the_nodes_address_only()
            self.model = ray.get(stored)  # unpickled in the replica, onto the device that it has

        @serve.batch(max_batch_size=LARGEST_BATCH, batch_wait_timeout_s=0.02)
        async def score(self, rows: list[torch.Tensor]) -> list[dict[str, Any]]:
            scores = self.model(torch.stack(rows).to(self.model.device))
            return [{"scores": row, "batch": len(rows), "device": str(scores.device)} for row in scores.tolist()]

        async def __call__(self, request: Request) -> Any:
            # A bad request is refused here, where it cannot fail the others in its batch.
            try:
                row = torch.tensor(await request.json(), dtype=torch.float32).view(FEATURES)
            except (TypeError, ValueError, RuntimeError):
                return JSONResponse({"error": f"send a JSON list of {FEATURES} numbers"}, status_code=400)
            return await self.score(row)

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    deployment = serve.deployment(
        Scorer, num_replicas=replicas, max_ongoing_requests=2 * LARGEST_BATCH, ray_actor_options={"num_gpus": gpus}
    )
    # Through the object store the model is held once on each machine, and not in Serve's own records.
    serve.run(deployment.bind(ray.put(model)))


def ask(port: int, rows: list[Any]) -> list[dict[str, Any]]:
    """Sends each row in a request of its own, many at a time."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(row: Any) -> Any:
        with opener.open(f"http://127.0.0.1:{port}", json.dumps(row).encode(), timeout=120) as response:
            return json.load(response)

    with ThreadPoolExecutor(LARGEST_BATCH) as pool:
        return list(pool.map(post, rows))


def main() -> None:
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    model, rows = make_model(), torch.randn(100, FEATURES)
    expected = model(rows)
    with local_cluster(cpus=2):
        deploy(compile_for_batches(model), port)
        answers = ask(port, rows.tolist())
    error = (torch.tensor([answer["scores"] for answer in answers]) - expected).abs().max()
    largest = max(answer["batch"] for answer in answers)
    print(f"{len(answers)} requests on {answers[0]['device']}, in batches of up to {largest}; error {error:.1e}")


if __name__ == "__main__":
    main()
