"""What must hold once all the other subjects are done."""

from .table import expected, judged, skipped


def check(nodes, gpu, settings_before, outstayed):
    changed, count = gpu.changed_since(settings_before), len(settings_before)
    ours = f"{count - len(changed)} as before (nvidia-smi)"
    what = f"settings {' '.join(changed)}".strip()
    yield judged(what, "", ours, f"all {count}", not changed)
    yield expected("helpers that outstayed their jobs", outstayed, 0)
    tracebacks = sum(node.errors.read_text().count("Traceback") for node in nodes)
    yield expected("tracebacks on standard error", tracebacks, 0)
    # An ordinary user's `gpuhooks run` takes its state and its log with it.
    logged = [node for node in nodes if node.log()]
    if not logged:
        yield skipped("`status` and the log", "none of these subjects left a log")
        return
    yield expected("crashes in `status`", sum(len(n.status()["crashes"]) for n in logged), 0)
    events = [event for node in logged for event in node.log()]
    bad = {e["event"] for e in events if "exception" in e or e["level"] == "error"}
    yield expected(f"errors in {len(events)} log lines", bad, set())
    yield expected("setters in the log", sum(e["event"] == "gpu_changed" for e in events), 0)
