"""How a team's checkpoint describes itself."""

from typing import ClassVar

from rlpipe.config.pipeline import KindName
from rlpipe.config.team import TeamNetwork
from rlpipe.policy.header import Header
from rlpipe.team.roster import Roster


class TeamHeader(Header):
    of_kind: ClassVar[KindName | None] = "team"

    network: TeamNetwork

    @property
    def inputs(self) -> int:
        roster = Roster.of(self.spaces)
        return roster.width + len(roster.agents)
