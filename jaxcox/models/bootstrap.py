"""`bootstrap`, for any model that can be fitted again under other weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_count, check_flag, check_memory
from jaxcox.devices import Positions, check_hosts_agree, chunk_size, in_chunks
from jaxcox.inference.bootstrap import Bootstrap, Draws, Refits, collect, with_slack
from jaxcox.inference.resampling import Weights, resampler


class Resampling:
    """A base for results that have `_design`, `coef` and `converged`.

    Weights come in batches, with one for each row of the design. They include `design.weights`,
    but not `design.counts`.
    """

    def _refitter(self) -> Callable[[Weights], Any]:
        """A function from weights to `Refits`, or to a batch of `Solution`s. Threads call it."""
        raise NotImplementedError

    def _resampled_curves(
        self, new: Any, times: Any, **options: Any
    ) -> tuple[pd.DataFrame, Callable[[Draws, Weights], np.ndarray]]:
        """The fit's own curves, and a function for those of replicates: chunk x rows x times."""
        raise ValueError("The replicates of this model have no survival curves.")

    def _replicates(self: Any, bootstrap: Any, seed: int, progress: bool | None) -> Bootstrap:
        """From a keyword that takes a number of replicates, or the result of `bootstrap`."""
        if not isinstance(bootstrap, Bootstrap):
            check_count("bootstrap", bootstrap, 2)
            return self.bootstrap(bootstrap, seed=seed, progress=progress)  # type: ignore[no-any-return]
        same = len(bootstrap._design.follow_up.event) == len(self._design.follow_up.event)
        if not (same and bootstrap._estimate.equals(self.coef)):
            raise ValueError("`bootstrap` must be a number, or come from this fit's `bootstrap()`.")
        return bootstrap

    def bootstrap(
        self: Any,
        n: int = 1000,
        *,
        seed: int = 0,
        strata: Any = None,
        bayesian: bool = False,
        chunk: int | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Fit `n` times more to resampled rows, with clusters, subjects and matched sets whole.

        Args:
            n: The number of replicates.
            seed: The same seed gives the same replicates, whatever `n`, `chunk` and the devices.
            strata: True to resample within the model's strata, or a label for each row.
            bayesian: Give each unit an exponential weight, in place of drawing with replacement.
            chunk: How many replicates are fitted at once. Memory grows with it.
            progress: Whether to show a bar; by default, after 2 s in a terminal or notebook.
        """
        check_count("n", n, 2)
        check_count("seed", seed, 0)
        check_flag("bayesian", bayesian)
        if not self.converged:
            raise ValueError(
                "The fit itself has no finite optimum, so its replicates would mean nothing. "
                "Follow the remedy in its `notes` first."
            )
        design, estimate = self._design, self.coef
        n, p, rows = int(n), len(estimate), len(design.follow_up.event)
        size = chunk_size(chunk, rows)
        check_memory(6.0 * n * (p + 1), f"{n:,} replicates", "Ask for fewer.")
        check_memory(32.0 * min(size, n) * rows, "A chunk", "Pass a smaller `chunk`.")
        draw = resampler(design, int(seed), strata, bool(bayesian))
        job = n, estimate.to_numpy(np.float32), design.follow_up.time_rank
        check_hosts_agree(*job, draw.weights(np.array([0])))
        refit, event = self._refitter(), design.follow_up.event.astype(float)
        errors = np.sqrt(np.diag(self._solution.cov)[:p])

        def work(numbers: Positions) -> tuple[Refits, np.ndarray]:
            weights = draw.weights(numbers)
            fits = refit(weights)
            if not isinstance(fits, Refits):
                fits = with_slack(fits, estimate.notna().to_numpy(), errors)
            return fits, np.einsum("ij,j->i", weights, event) > 0

        fits, eventful = in_chunks(work, n, size, progress=progress, label="bootstrap")
        return collect(fits, eventful, estimate, design, draw, self._resampled_curves)
