"""What Prometheus can scrape from `rlpipe host`."""

from collections.abc import Iterator, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rlpipe.serving.follower import Follower
from rlpipe.serving.step_log import StepLog

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1)


class Metrics(Collector):
    def __init__(self, follower: Follower, log: StepLog, units: Sized) -> None:
        self._follower, self._log, self._units = follower, log, units
        self.registry = own = CollectorRegistry()
        self.steps = Counter("rlpipe_steps", "Steps answered.", ["status"], registry=own)
        self.refusals = Counter("rlpipe_refusals", "Requests refused.", ["code"], registry=own)
        self.seconds = Histogram(
            "rlpipe_step_seconds", "Time to work out a step.", buckets=_BUCKETS, registry=own
        )
        for status in ("ok", "fallback"):
            self.steps.labels(status)
        ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        follower, served, log = self._follower, self._follower.current, self._log
        gauges = [
            ("champion_version", "0 where there is none.", (served and served.version) or 0),
            ("champion_behind", "1 if it cannot be followed.", follower.problem is not None),
            ("handed_back", "Hand-backs that await a release.", len(follower.hand_backs.standing)),
            ("units", "Units with a history.", len(self._units)),
            ("log_rows_waiting", "Steps in memory, not yet logged.", log.waiting),
            ("log_seconds_left", "Until the log fills its disk.", log.seconds_left),
        ]
        counters = [
            ("champion_swaps", "Changes of champion.", follower.swaps),
            ("log_rows", "Steps logged.", log.written),
            ("log_rows_lost", "Steps not logged.", log.lost),
        ]
        for family, members in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            yield from (family(f"rlpipe_{name}", text, value) for name, text, value in members)
