#!/bin/sh
# Keeps the standby's static pod in the kubelet's folder, by the note that the leading agent writes.
#
#   install   Runs beside the agent. While the note says $DIGEST, the folder is to hold $MANIFEST.
#   remove    Runs in the static pod itself, since an agent that wants no standby has no way to that folder.
#   purge     Removes it at once, as the last step of a cleanup.
manifests=${MANIFESTS:-/run/manifests}
note=${STATE:-/var/lib/edgeproxy}/standby-pod
pod=$manifests/edgeproxy-standby.json
draft=$manifests/.edgeproxy-standby.new # The kubelet passes over a name that starts with a dot.

asks_for() {
    { read -r asked <"$note"; } 2>/dev/null && [ "$asked" = "$1" ]
}

is_installed() {
    { IFS= read -r found <"$pod"; } 2>/dev/null && [ "$found" = "$MANIFEST" ]
}

install() {
    asks_for "$DIGEST" || return
    if ! is_installed; then
        # After a power cut at any moment, the kubelet finds a whole manifest.
        printf '%s\n' "$MANIFEST" >"$draft" && sync "$draft" && mv "$draft" "$pod" && sync "$manifests" || return
        echo "installed the standby pod $DIGEST"
    fi
    : >"${PROBES:-/run/edgeproxy}/standby-installed"
}

remove() {
    asks_for none && purge
}

purge() {
    rm -f "$pod" "$draft" && rm -f "$note"
}

umask 077
case ${1:-} in
purge) purge ;;
install | remove)
    trap 'kill $! 2>/dev/null; exit 0' TERM INT
    while :; do
        "$1"
        sleep "${PAUSE:-5}" &
        wait $!
    done
    ;;
*)
    echo "usage: $0 install|remove|purge" >&2
    exit 2
    ;;
esac
