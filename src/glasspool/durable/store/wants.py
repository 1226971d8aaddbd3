"""Which stored jobs a pool asks for, given its limits and the jobs that it has in hand."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from glasspool.durable.backends.protocol import Line, Want
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.sourcing import Delivery, Host

#: A line that this process's own rules may hold starts with this many jobs.
_FIRST = 2


class Hand:
    """The jobs in hand, line by line, as far as rules that only this process knows may hold them.

    Those rules are `"auto"` and the user's own. The store cannot tell when they will open, so each
    such line keeps a few jobs waiting here, which also shows the rules that there is demand.
    """

    def __init__(
        self,
        host: Host,
        tasks: list[DeclaredTask],
        held: Iterable[Delivery],
        ended: Iterable[Delivery],
    ) -> None:
        self._local = {t.name for t in tasks if t.limits.custom or t.limits.adapts(host.auto)}
        #: How many more jobs than its first few each line may keep waiting here.
        self._earned: Counter[Line] = Counter()
        self._waiting: dict[Line, list[Delivery]] = defaultdict(list)
        #: Some of those jobs are about to start, and their line may then take more.
        self.starting = False
        for delivery in held if self._local or host.parks_jobs else ():
            line = delivery.record.task, delivery.record.key
            if delivery.parked or (line[0] in self._local and not delivery.started):
                self._waiting[line].append(delivery)
                self.starting |= not delivery.parked
            elif line[0] in self._local:
                self._earned[line] += 1
        for delivery in ended if self._local else ():
            if delivery.record.task in self._local:
                self._earned[delivery.record.task, delivery.record.key] += 2

    def _room(self, line: Line) -> int:
        """How many more of a line's jobs may wait here. It is negative if too many do."""
        most = self._earned[line] + _FIRST if line[0] in self._local else 0
        return most - len(self._waiting.get(line, ()))

    def want(self, task: DeclaredTask, room: int, limited: bool) -> Want:
        rates = [rate.n for rate in task.limits.rates if rate.cost is None]
        most = int(min(room, task.limits.places, *rates))
        lines = [line for line in (*self._earned, *self._waiting) if line[0] == task.name]
        rooms = {line[1]: min(max(self._room(line), 0), most) for line in lines}
        per_key = min(most, _FIRST) if task.name in self._local else most
        return Want(task.name, limited, per_key, rooms)

    def surplus(self) -> list[Delivery]:
        """The parked jobs that should wait in the store, where any process can get them."""
        over = {line: self._room(line) for line in self._waiting}
        last = (self._waiting[line][room:] for line, room in over.items() if room < 0)
        return [delivery for some in last for delivery in some if delivery.parked]
