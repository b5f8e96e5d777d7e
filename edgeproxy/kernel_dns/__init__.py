"""DNS answers from an eBPF program on pods' links. They are the cheapest, and go on while the agent is down.

service ─> mirror ─> entries, layout ─> libbpf ─> responder.bpf.c
   └─────> clients, filters
"""
