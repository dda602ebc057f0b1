"""The base of our estimators, which saves them without a pickle."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from latentprog._bundles import Arrays, load_bundle, save_bundle
from latentprog._files import PathLike, StoredFormat

# These say where to compute, and the next machine will have its own.
_LOCAL_SETTINGS = ("device", "memory_gb")


class Estimator(BaseEstimator):
    """What it learns is in arrays whose names end in `_`."""

    _format: ClassVar[StoredFormat]

    def save(self, path: PathLike) -> None:
        """Write the settings and what was learnt to one safetensors file."""
        check_is_fitted(self)
        settings = {
            name: None if name in _LOCAL_SETTINGS else np.asarray(value).tolist()
            for name, value in self.get_params().items()
        }
        header, arrays = self._learnt()
        save_bundle(path, self._format, {"settings": settings, **header}, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read the file that `save` wrote."""
        header, arrays = load_bundle(path, cls._format)
        if foreign := sorted(header["settings"].keys() - cls().get_params().keys()):
            raise ValueError(f"{path} holds another estimator: {cls.__name__} has no {foreign[0]}.")
        return cls(**header["settings"])._restore(header, arrays)

    def _learnt(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {name[:-1]: array for name, array in vars(self).items() if name.endswith("_")}

    def _restore(self, header: Mapping[str, Any], arrays: Arrays) -> Self:
        for name, array in arrays.items():
            setattr(self, f"{name}_", array)
        return self
