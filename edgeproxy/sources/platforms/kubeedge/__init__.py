"""KubeEdge's MetaServer, which looks like an API server and is two things.

A list or a GET is relayed to cloudcore. If that fails, for whatever reason, the reply is a 200 with the rows
that edgecore has stored. `cloud.py` tells the two apart.

A watch is served from those rows. Opening one makes cloudcore push each object that it has not yet pushed at
that version, and keep a sync record of it. The watch first replays every row, stale and deleted ones too,
and then reports only pushes that are newer than every row was at its start.

Lists cost the uplink, and replays are free. So `mirror.py` lists a kind once and then lives on its rows,
`source.py` decides when they can be believed, and `slices.py` undoes what cloudcore does to endpoints.
`nodes.py` never watches another Node, since a sync record of one can cut this node off from the cloud.
"""
