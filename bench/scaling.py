"""How compile time and memory grow with a model's depth: `python -m bench.scaling`.

The transformers are narrow, so that the compiler's own work shows. Each is compiled in a new process.
"""

import argparse
import concurrent.futures
import gc
import multiprocessing
import resource
import time

import torch
import transformers

import cupola
from cupola import _job, _progress

FAMILIES = {"bert": transformers.BertConfig, "llama": transformers.LlamaConfig}
FIGURES = ("export (s)", "build (s)", "first call (ms)", "peak growth (MiB)", "arena (KiB)")


def _peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _compile(family: str, layers: int, options: argparse.Namespace) -> tuple[float, ...]:
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = FAMILIES[family](num_hidden_layers=layers, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config).eval().to(options.device)
    tokens = torch.randint(100, (2, 16), device=options.device)
    ranged = cupola.Input(min_shape=(1, 8), opt_shape=(2, 16), max_shape=(8, 64), dtype=torch.int64)

    # Processor time, which other programs hardly disturb.
    marks = [time.process_time()]
    job = _job.Job.of(model, ((ranged if options.dynamic else tokens,), {}), {})
    marks.append(time.process_time())
    engine = job.build(_progress.Progress())
    marks.append(time.process_time())
    fast = cupola.CompiledModule(engine)
    fast(tokens)
    marks.append(time.process_time())
    seconds = (marks[1] - marks[0], marks[2] - marks[1], 1000 * (marks[3] - marks[2]))
    return *seconds, _peak_mebibytes(), fast.inspect()["memory"]["arena_bytes"] / 1024


def _measure(family: str, layers: int, options: argparse.Namespace) -> tuple[float, ...]:
    """A first, shallow model pays for whatever is loaded or compiled only once."""
    settled = _compile(family, 2, options)[3]
    gc.collect()
    gc.freeze()  # or one full collection, of all that the libraries hold, would count against the deep model
    export, build, call, peak, arena = _compile(family, layers, options)
    return export, build, call, peak - settled, arena


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--layers", nargs="+", type=int, default=[12, 120])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dynamic", action="store_true", help="compile for a range of batch sizes and lengths")
    options = parser.parse_args()

    print(f"{'model':<12}" + "".join(f"{name:>19}" for name in FIGURES))
    for family in options.families:
        for layers in options.layers:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(_measure, family, layers, options).result()
            print(f"{f'{family}-{layers}':<12}" + "".join(f"{value:>19.2f}" for value in figures), flush=True)


if __name__ == "__main__":
    main()
