from edgeproxy.runtime.problems import MAX_PROBLEMS, ObjectRef, Problems


def test_a_flood_of_mistakes_is_bounded_and_hides_no_fault(caplog):
    problems = Problems()
    for number in range(2 * MAX_PROBLEMS):
        problems.report("UnreadableScope", ObjectRef("Service", "default", f"web-{number}"), "a typo")
    assert len(problems) == MAX_PROBLEMS
    for _ in range(100):
        problems.clear("RulesFailed", "IPv4 rules")
        caplog.clear()
        problems.report("RulesFailed", "IPv4 rules", "refused")
    assert [each.message for each in problems if each.reason == "RulesFailed"] == ["refused"]
    assert "IPv4 rules: refused" in caplog.text
