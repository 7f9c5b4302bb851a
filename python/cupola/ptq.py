"""Calibrators for INT8 and FP8, under the names that Torch-TensorRT gave them. See docs/precision.md."""

import enum
import os
from collections.abc import Iterable
from typing import Any

__all__ = ["CacheCalibrator", "CalibrationAlgo", "DataLoaderCalibrator"]


class CalibrationAlgo(enum.Enum):
    """How an activation's range is chosen. Each value is one of the setting calibration_algorithm."""

    MINMAX_CALIBRATION = "min_max"
    ENTROPY_CALIBRATION_2 = ENTROPY_CALIBRATION = "entropy"
    PERCENTILE_CALIBRATION = LEGACY_CALIBRATION = "percentile"


class DataLoaderCalibrator:
    """Calibrates on the batches of `dataloader`, and writes what it finds to `cache_file`.

    With `use_cache`, a cache that exists is read instead. `device` is accepted and not needed.
    """

    def __init__(
        self,
        dataloader: Iterable[Any] | None,
        cache_file: str | os.PathLike[str] | None = None,
        use_cache: bool = False,
        algo_type: CalibrationAlgo | str | None = None,
        device: Any = None,
    ) -> None:
        self.dataloader = dataloader
        self.cache_file = cache_file
        self.use_cache = use_cache
        self.algo_type = algo_type


class CacheCalibrator(DataLoaderCalibrator):
    """Reads an earlier calibration, and needs no data."""

    def __init__(self, cache_file: str | os.PathLike[str], algo_type: CalibrationAlgo | str | None = None) -> None:
        super().__init__(None, cache_file, True, algo_type)
