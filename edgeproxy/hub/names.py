"""The labels and annotations that only the hub reads or writes."""

ORDER = "edgeproxy.io/rollout-order"  # The user's annotation on an EdgeApplication.

APPLICATION = "edgeproxy.io/application"  # Labels every object made for an EdgeApplication.
APPLIED = "edgeproxy.io/applied"  # On those objects: what was last written.
TARGET_GROUP = "edgeproxy.io/target-group"  # Labels the workloads and pods of a group target.
TARGET_LABELS = "edgeproxy.io/target-labels"  # Labels those of a label target.
CLAIMED_BY = "edgeproxy.io/claimed-by"  # On a Node: the NodeGroup for which the hub labelled it.
PREVIOUS_ZONE = "edgeproxy.io/previous-zone"  # On a Node: the zone that `topologyEnabled` replaced.
ALLOCATED = "edgeproxy.io/allocated-addresses"  # On a Service: the gateway addresses that the hub wrote.
