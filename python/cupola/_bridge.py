"""Finds the libtorch bridge for the running PyTorch, or builds it, and calls it. Only TorchScript needs it."""

import ctypes
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cupola import _errors, _native, logging
from cupola._errors import AccuracyError, UnavailableError
from cupola._progress import Progress

_FILE = "cupola_torch.dll" if sys.platform == "win32" else "libcupola_torch.so"
_SOURCES = Path(__file__).parent / "bridge"
_INACCURATE = 100
_WRITE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_PROGRESS = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int32, ctypes.c_int32)


def bytes_at(address: int, size: int) -> bytes:
    """ctypes.string_at stops at 2 GB."""
    return bytes((ctypes.c_char * size).from_address(address)) if size else b""


def _built_for(library: Path) -> str | None:
    note = library.with_name("cupola_torch.version")
    return note.read_text().strip() if library.is_file() and note.is_file() else None


def is_for_this_pytorch(library: Path) -> bool:
    return _built_for(library) == str(torch.__version__)


def _cache_folder() -> Path | None:
    """Its name covers all that the built file depends on, the paths that it links by among them."""
    root = _native.cache_directory()
    if not root or not _SOURCES.is_dir():
        return None
    key = hashlib.sha256(repr((torch.version.git_version, torch.__file__, _native.library_path())).encode())
    for source in sorted([*_SOURCES.glob("src/*"), *_SOURCES.glob("include/cupola/*")]):
        key.update(source.read_bytes())
    return Path(root) / "bridge" / f"{torch.__version__}-{key.hexdigest()[:16]}"


def _ready() -> Path | None:
    """The bridge for this PyTorch, where it need not be built."""
    if named := os.environ.get("CUPOLA_BRIDGE"):
        places = [Path(named)]
    else:
        cached = _cache_folder()
        places = [Path(_native.library_path()).with_name(_FILE), *([cached / _FILE] if cached else [])]
    return next(filter(is_for_this_pytorch, places), None)


def _command(output: Path) -> list[str]:
    root, core = Path(torch.__file__).parent, Path(_native.library_path())
    includes = [
        _SOURCES / "include",
        _SOURCES / "third_party",
        root / "include",
        root / "include/torch/csrc/api/include",
    ]
    common = ["-Dcupola_torch_EXPORTS", *(f"-I{folder}" for folder in includes), str(_SOURCES / "bridge.cpp")]
    if sys.platform == "win32":
        flags = ["/nologo", "/std:c++20", "/O2", "/EHsc", "/MD", "/LD", "/bigobj", "/utf-8", "/DNOMINMAX"]
        libraries = [_SOURCES.parent / "cupola.lib", root / "lib/torch_cpu.lib", root / "lib/c10.lib"]
        return [os.environ.get("CXX", "cl"), *flags, *common, f"/Fe{output}", "/link", *map(str, libraries)]
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-s", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    links = ["-Wl,--no-as-needed,--no-undefined", "-ltorch", "-ltorch_cpu", "-lc10", "-lcupola"]
    for folder in (root / "lib", core.parent):
        links += [f"-L{folder}", "-Xlinker", f"-rpath={folder}"]
    return [*shlex.split(os.environ.get("CXX", "c++")), *flags, *common, "-o", str(output), *links]


def _build(folder: Path) -> None:
    logging.log(
        logging.Level.Warning,
        f"building the TorchScript bridge for PyTorch {torch.__version__}, which takes about a minute, once",
    )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = _command(Path(scratch) / _FILE)
        try:
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise UnavailableError(
                f"TorchScript needs a bridge for PyTorch {torch.__version__}, and building it needs a C++20 compiler: "
                f"'{command[0]}' cannot be run ({error.strerror}). Install one, or set CXX. An nn.Module or an "
                "ExportedProgram compiles without it"
            ) from None
        if done.returncode != 0:
            raise UnavailableError(
                f"the TorchScript bridge does not build for PyTorch {torch.__version__}; CXX must name a C++20 "
                f"compiler.\n{shlex.join(command)}\n{(done.stdout + done.stderr)[:4000]}"
            )
        # The library comes last, so that a process which finds it needs no lock.
        (folder / "cupola_torch.version").write_text(str(torch.__version__))
        os.replace(Path(scratch) / _FILE, folder / _FILE)


def path() -> Path:
    """The bridge for this PyTorch, which is built if there is none."""
    if ready := _ready():
        return ready
    named, folder = os.environ.get("CUPOLA_BRIDGE"), _cache_folder()
    if named or folder is None:
        library = Path(named or Path(_native.library_path()).with_name(_FILE))
        version = _built_for(library)
        found = f"was built for libtorch {version}" if version else "or the cupola_torch.version beside it is missing"
        remedy = "Unset CUPOLA_BRIDGE" if named else "Set CUPOLA_CACHE_DIR" if _SOURCES.is_dir() else "Install with pip"
        raise UnavailableError(
            f"the TorchScript bridge '{library}' {found}, and this is PyTorch {torch.__version__}. "
            f"{remedy} to have one built, or build it with -DCUPOLA_BUILD_TORCH=ON for this PyTorch"
        )
    import filelock  # which PyTorch depends on

    try:
        folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            if _ready() is None:
                _build(folder)
    except OSError as error:
        raise UnavailableError(f"cannot build the TorchScript bridge: {error}. Set CUPOLA_CACHE_DIR") from error
    return folder / _FILE


def _call(library: ctypes.CDLL, request: Any, settings: _native.Settings, data: bytes, progress: Progress) -> bytes:
    pieces: list[bytes] = []

    def write(_: int, address: int, size: int) -> int:
        try:
            pieces.append(bytes_at(address, size))
        except MemoryError:
            return 1
        return 0

    status = library.cupola_torch_perform(
        json.dumps(request, allow_nan=False).encode(),
        ctypes.c_void_p(settings.address),
        data,
        ctypes.c_size_t(len(data)),
        _PROGRESS(lambda _, phase, done, total: not progress.report(phase.decode(), done, total)),
        _WRITE(write),
        None,
    )
    if status != 0:
        kind = AccuracyError if status == _INACCURATE else _errors.for_status(status)
        raise kind(library.cupola_torch_last_error().decode(errors="replace"))
    return b"".join(pieces)


@functools.cache
def load() -> ctypes.CDLL:
    """Makes the engine's class and operator known to TorchScript."""
    file = path()
    try:
        library = ctypes.CDLL(str(file))
    except OSError as error:
        raise UnavailableError(
            f"the TorchScript bridge '{file}' cannot be opened: {error}. Remove it, and one is built for this PyTorch"
        ) from error
    library.cupola_torch_last_error.restype = ctypes.c_char_p
    _call(library, {"action": "register"}, _native.Settings(), b"", Progress())
    return library


def load_if_ready() -> None:
    """So that torch.jit.load reads a compiled module once the package is imported. Nothing is built."""
    try:
        if _ready():
            load()
    except (OSError, UnavailableError) as error:
        logging.log(logging.Level.Info, str(error))


def _wait_for_this_threads_stream(gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.current_stream(gpu).synchronize()


def perform(
    request: dict[str, Any],
    settings: _native.Settings,
    module: torch.jit.ScriptModule | None = None,
    examples: Sequence[torch.Tensor] = (),
    data: bytes = b"",
) -> Any:
    """What the bridge gives or writes for a request, as cupola/torch_entry.h describes it."""
    library = load()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    # The work is on another thread, whose stream is not the caller's.
    _wait_for_this_threads_stream(gpu)

    def work() -> Any:
        torch.ops.cupola._exchange(None if module is None else module._c, list(examples))
        written = _call(library, request, settings, data, progress)
        _wait_for_this_threads_stream(gpu)
        return written or torch.ops.cupola._exchange(None, [])

    with Progress() as progress:
        result = progress.run(work)
    return torch.jit._recursive.wrap_cpp_module(result) if isinstance(result, torch.ScriptModule) else result
