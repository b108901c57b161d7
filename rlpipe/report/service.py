"""The service's record: a section of a run's report, and a page of its own."""

from dataclasses import dataclass

from rlpipe.report.charts import Axis, Plot
from rlpipe.report.page import render
from rlpipe.serving.record import Disagreement, ServiceRecord


@dataclass(frozen=True)
class ServiceSection:
    """What `service.html` takes as `service`."""

    record: ServiceRecord

    def page(self, name: str) -> str:
        return render("service_page.html", name=name, service=self)

    @staticmethod
    def trends(action: Disagreement) -> list[Plot]:
        """The applied and the proposed action, on one axis."""
        axis = Axis.around([*action.applied, *action.proposed])
        return [
            Plot.over_steps(list(enumerate(values)), axis)
            for values in (action.applied, action.proposed)
        ]
