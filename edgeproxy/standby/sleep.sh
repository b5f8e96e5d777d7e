#!/bin/sh
# What a standby is while it is not needed: a shell that waits in the kernel for the leader's lock.
# The arguments are the state folder, its cache, the seconds that the lock must be free, and the command to become.
folder=$1 cache=$2 grace=$3
shift 3

child=''
trap 'kill "$child" 2>/dev/null; exit 0' TERM INT
await() { # A signal would not interrupt a command in the foreground.
    "$@" &
    child=$!
    wait "$child"
}

while :; do
    # The dot keeps flock from making a file in place of a missing folder.
    await flock --shared "$folder/." true 2>/dev/null
    await sleep "$grace"
    if [ -s "$cache" ] && flock --shared --nonblock "$folder/." true; then
        exec "$@"
    fi
done
