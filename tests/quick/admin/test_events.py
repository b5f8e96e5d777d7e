from edgeproxy.admin.events import BURST, REFILL_SECONDS, REPEAT_SECONDS, EventBudget
from edgeproxy.admin.mistakes import report_unreadable_scopes
from edgeproxy.cluster.names import SCOPE
from edgeproxy.cluster.records import Namespace, Service
from edgeproxy.runtime.problems import Problem
from tests.quick.admin.scenery import WEB, cluster


def mistakes(count):
    return [Problem("UnreadableScope", f"Service default/s{number}", "typo") for number in range(count)]


def told(budget, standing, now):
    return list(iter(lambda: budget.take(standing, now), None))


def test_a_flood_is_told_slowly_and_each_in_its_turn():
    budget, standing = EventBudget(0), mistakes(200)
    assert told(budget, standing, 0) == standing[:BURST]
    assert told(budget, standing, REFILL_SECONDS / 2) == []
    later = [each for turn in range(1, 196) for each in told(budget, standing, turn * REFILL_SECONDS)]
    assert later == standing[BURST:]


def test_a_lasting_mistake_is_told_again_when_its_event_has_expired():
    budget, standing = EventBudget(0), mistakes(1)
    assert [len(told(budget, standing, now)) for now in (0, REPEAT_SECONDS - 1, REPEAT_SECONDS)] == [1, 0, 1]


def test_a_flapping_mistake_cannot_outrun_the_budget():
    budget = EventBudget(0)
    count = sum(len(told(budget, mistakes(now % 2), now)) for now in range(10 * REFILL_SECONDS))
    assert BURST < count <= BURST + 10


def test_an_unreadable_scope_is_reported_on_the_object_that_has_it():
    context = cluster()
    report_unreadable_scopes(context)

    def blamed(change, *arguments):
        change(*arguments)
        context.view.refresh()
        return [str(problem.mistake_in) for problem in context.problems]

    assert blamed(context.store.put, Namespace("default", scope="gruop")) == ["Namespace default"]
    assert blamed(context.store.put, Namespace("default", scope="group")) == []
    assert blamed(context.store.put, Service(*WEB, annotations={SCOPE: ""})) == ["Service default/web"]
    assert blamed(context.store.delete, Service, WEB) == []
