"""The time limit and the progress reporting of a fit."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

# Receives the name of the current stage, and the completed fraction of the whole fit.
type ProgressCallback = Callable[[str, float], object]


@dataclass(frozen=True)
class Budget:
    """An interval of a fit, with its part of the time limit and of the reported progress.

    Attributes:
        progress_callback: The function that receives progress reports, if any.
        time_limit: The seconds that the whole fit may take, or None for no limit.
        stage: The name under which progress is reported.
        start: The fraction of the whole fit at which this interval starts.
        stop: The fraction of the whole fit at which this interval stops.
        start_time: The `time.monotonic()` at which the whole fit started.
    """

    progress_callback: ProgressCallback | None = None
    time_limit: float | None = None
    stage: str = "learning the kernel"
    start: float = 0.0
    stop: float = 1.0
    start_time: float = field(default_factory=time.monotonic)

    def allocate(self, start: float, stop: float, stage: str | None = None) -> Self:
        """Return the budget for the fractions `start` to `stop` of this interval.

        It reports under the name `stage`, or by default under this budget's stage.
        """
        length = self.stop - self.start
        return replace(
            self,
            stage=stage or self.stage,
            start=self.start + start * length,
            stop=self.start + stop * length,
        )

    def restart(self) -> Self:
        """Return a budget for a refit: the clock starts now, and no progress is reported.

        Progress that has been reported already cannot go backward.
        """
        return replace(self, progress_callback=None, start_time=time.monotonic())

    def report_progress(self, fraction: float) -> None:
        """Report that this `fraction` of the interval is complete."""
        if self.progress_callback:
            self.progress_callback(self.stage, self.start + fraction * (self.stop - self.start))

    @property
    def elapsed_fraction(self) -> float:
        """The fraction of this interval's time that has elapsed, or 0 with no time limit.

        It is negative if the fit is ahead of schedule, and exceeds 1 after the interval's deadline.
        """
        if self.time_limit is None:
            return 0.0
        fraction_of_fit = (time.monotonic() - self.start_time) / self.time_limit
        return (fraction_of_fit - self.start) / (self.stop - self.start)

    def iterate_steps(self, step_count: float) -> Iterator[float]:
        """Report and yield the completed fraction of the interval, in [0, 1), before each step.

        There are `step_count` steps, rounded and at least 1, or fewer if time runs out.
        """
        fraction_per_step = 1 / max(round(step_count), 1)
        fraction_by_steps = 0.0
        while True:
            fraction = max(fraction_by_steps, self.elapsed_fraction)
            if fraction >= 1 - 1e-9:
                return
            self.report_progress(fraction)
            yield fraction
            fraction_by_steps += fraction_per_step
