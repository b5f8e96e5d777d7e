#!/bin/sh
# The image's entry point. It takes the arguments of `edgeproxy`, and for `run` it restarts an agent that a signal
# has killed. DNS is down until the agent is back, and the kubelet would wait 10 s or more from the second time on.
#
# An agent that exits by itself, as on a fatal error, is not restarted: the kubelet gets its status. So it does
# when the agent keeps dying. This is a shell script because a second Python process would take 8 MiB.
[ "${1:-}" = run ] || exec edgeproxy "$@"

# Each death adds to a score, and at the limit the kubelet takes over. SIGKILL comes from outside the agent, so it
# counts for less than a crash such as SIGSEGV: the limit is 30 kills, or 3 crashes.
kill_score=1 crash_score=10 score_limit=30
healthy_seconds=600 # A life this long clears the score, as it does the kubelet's back-off.

agent='' stopping='' score=0
trap 'stopping=yes interrupted=yes; kill -TERM "$agent" 2>/dev/null' TERM INT

while :; do
    IFS=. read -r began _ </proc/uptime
    # It gets a process group of its own, by which its children are found, and dies if this script does.
    setsid setpriv --pdeathsig KILL edgeproxy "$@" &
    agent=$!
    [ -z "$stopping" ] || kill -TERM "$agent"

    interrupted=yes
    while [ -n "$interrupted" ]; do # A signal ends `wait` early.
        interrupted=''
        wait "$agent" 2>/dev/null
        status=$?
    done
    # Neither keepalived nor a half-done write of rules may run beside the next agent.
    kill -KILL "-$agent" 2>/dev/null
    agent=''
    if [ -n "$stopping" ] || [ "$status" -le 128 ]; then
        exit "$status"
    fi

    signal=$(kill -l "$status")
    IFS=. read -r now _ </proc/uptime
    [ $((now - began)) -lt $healthy_seconds ] || score=0
    if [ "$signal" = KILL ]; then score=$((score + kill_score)); else score=$((score + crash_score)); fi
    if [ $score -ge $score_limit ]; then
        echo "edgeproxy: the agent died of SIG$signal, and has died too often to be restarted" >&2
        exit "$status"
    fi
    echo "edgeproxy: the agent died of SIG$signal; restarting it" >&2
done
