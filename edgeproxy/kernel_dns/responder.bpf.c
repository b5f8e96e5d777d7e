/* Answers pods' DNS queries at tc ingress of their links, from maps that Python fills.
 *
 * The query is overwritten with its reply and sent back. Whatever is in any way unusual goes on untouched,
 * and so reaches Python. layout.py packs the structures below. `make bpf` rebuilds the object.
 *
 * The agent lacks CAP_PERFMON, so the verifier also follows mispredicted branches and forbids comparing
 * pointers. Hence loops are unrolled, the packet is reached only through helpers, and work is done in a
 * per-CPU map and not on the stack, where each write would cost a speculation barrier. `barrier_var(s)` keeps
 * the compiler from saving pointers into that map there.
 */

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline
#define NEXT_FILTER TC_ACT_UNSPEC
/* Reads a value anew, so that the verifier knows no more of it than its type and the check that follows. */
#define FRESH(value) (*(volatile typeof(value) *)&(value))

#define NAME_SIZE 152 /* The longest Service name has 147 bytes. */
#define SHORT_NAME_SIZE 72 /* Hashing is the largest cost, so the usual names have a map with shorter keys. */
#define MAX_LABELS 16 /* With the root. */
#define MAX_QUERY 512
#define MAX_REPLY 1232
#define MAX_RECORDS_SIZE 1216
#define MAX_TIMED_RECORDS 16
#define MAX_TTL 30
#define SECOND 1000000000ull
#define SOA_SIZE 54
#define UDP_AT_V4 (ETH_HLEN + sizeof(struct iphdr))
#define UDP_AT_V6 (ETH_HLEN + sizeof(struct ipv6hdr))
#define FRAGMENT 0x3FFF /* More follow, or it has an offset. */
#define SPARE_DNS_PORT 253
#define LOWEST_PORT 768 /* The agent's checks of the path to Python come from lower ones. */
#define KNOWS_KERNEL_DNS 0xED9E0000

enum { TYPE_A = 1, TYPE_AAAA = 28, TYPE_SRV = 33, TYPE_OPT = 41, TYPE_IXFR = 251, TYPE_AXFR = 252 };
enum { QR = 0x8000, OPCODE = 0x7800, AA = 0x400, RD = 0x100, RA = 0x80, AD = 0x20, CD = 0x10, DO = 0x8000 };
enum { CLASS_IN = 1, RCODE_NXDOMAIN = 3 };
enum verdict { LOOK_FURTHER, NODATA, NXDOMAIN, ONE_RECORD };

struct soa { __u8 bytes[SOA_SIZE]; } __attribute__((aligned(8)));
struct state {
	__u64 expires; /* The agent keeps putting it off. */
	struct soa soa; /* As in a denial of the zone's own name. */
	__u8 zone_size;
	__u8 may_deny; /* Whether the maps of names are whole. */
};

struct client_key { __u32 link; struct in6_addr dns_address; };
struct mac { __u16 parts[3]; };
struct client { struct mac gateway; __u16 mtu; };

/* A name of the zone: what to do for each type, and for the names below it that are not in the map. */
struct name {
	__u8 a, aaaa, other, below;
	__u8 a_record[16], aaaa_record[28];
} __attribute__((aligned(8)));

/* All other answers: several addresses, or those of an outside name. */
struct question { __u8 name[NAME_SIZE]; __u16 type; __u8 dnssec_ok, checking_disabled; };
struct answer {
	__u64 expires; /* Zero for the zone's. */
	__u32 turn;
	__u16 flags, size;
	__be16 counts[3];
	__u16 ring_at, ring_size, stride; /* The addresses that rotate. */
	__u16 ttl_at[MAX_TIMED_RECORDS];
	__u8 records[MAX_RECORDS_SIZE];
};

struct dns_header { __be16 id, flags, questions, counts[3]; };
struct opt { __u8 root; __be16 type, udp_size; __u8 rcode, version; __be16 flags, size; } __attribute__((packed));

struct scratch {
	__u64 answered;
	union { /* Zeros follow the name, so each of its suffixes is a key as it stands. */
		struct question question;
		__u64 words[(256 + NAME_SIZE) / 8];
		__u8 name[256 + NAME_SIZE];
	};
	union { /* The UDP datagram: first the query, and at last the reply, for its checksum. */
		struct { struct udphdr udp; struct dns_header dns; __u8 labels[MAX_QUERY]; };
		__u8 datagram[2048 + 1280]; /* Room for any size at any offset, as the verifier asks. */
	};
	__u16 alignment; /* Of the IP header. */
	struct { struct mac to, from; __be16 type; } eth;
	union { struct iphdr ip4; struct ipv6hdr ip6; };
	struct client_key client;
	struct bpf_sock_tuple tuple;
	struct name entry;
	struct opt opt;
	struct soa soa;
	__u8 v6, udp_at, at, name_size, edns, verdict;
	__u16 type, flags, room, cut;
	__u16 size, records_at; /* Of the datagram, and from the start of the frame. */
	__be32 ttl;
	__u32 zero, listener_tag, listener_address;
	__u64 now;
};

#define MAP(name, kind, entries, flags, key_type, value_type) \
	struct { \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__uint(max_entries, entries); \
		__uint(map_flags, flags); \
		__uint(key_size, sizeof(key_type)); \
		__uint(value_size, sizeof(value_type)); \
	} name SEC(".maps")

MAP(state, ARRAY, 1, 0, __u32, struct state);
MAP(scratch, PERCPU_ARRAY, 1, 0, __u32, struct scratch);
MAP(dns_link, DEVMAP, 1, 0, __u32, __u32); /* The kernel empties it when that link is deleted. */
MAP(clients, HASH, 4096, BPF_F_NO_PREALLOC, struct client_key, struct client);
MAP(names, HASH, 65536, BPF_F_NO_PREALLOC, __u8[SHORT_NAME_SIZE], struct name);
MAP(long_names, HASH, 16384, BPF_F_NO_PREALLOC, __u8[NAME_SIZE], struct name);
MAP(answers, HASH, 4096, BPF_F_NO_PREALLOC, struct question, struct answer);

/* It reads the packet with no helper call, which matters since every packet meets it. */
unsigned long long load_half(void *skb, unsigned long long offset) asm("llvm.bpf.load.half");

INLINE __u16 fold(__u64 sum)
{
	sum = (sum & 0xFFFFFFFF) + (sum >> 32);
	sum = (sum & 0xFFFF) + (sum >> 16);
	sum = (sum & 0xFFFF) + (sum >> 16);
	return sum + (sum >> 16);
}

INLINE __u16 sum_of(void *start, const int size, __u64 sum)
{
#pragma unroll
	for (int at = 0; at < size; at += 4)
		sum += FRESH(*(__u32 *)(start + at));
	return fold(sum);
}

INLINE __u16 pseudo_header_sum(struct scratch *s)
{
	__u32 rest = s->udp.len + bpf_htons(IPPROTO_UDP);
	return s->v6 ? sum_of(&s->ip6.saddr, 32, rest) : sum_of(&s->ip4.saddr, 8, rest);
}

/* Of the `size` bytes of `datagram`. The helper takes whole words, and only so many. */
INLINE __u16 datagram_sum(struct scratch *s, __u32 sum)
{
	__builtin_memset(s->datagram + (FRESH(s->size) & 0x7FF), 0, 3);
#pragma unroll
	for (int at = 0; at < MAX_REPLY && FRESH(s->size) > at; at += 256) {
		__u64 size = FRESH(s->size) - at + 3;
		sum = bpf_csum_diff(0, 0, (void *)s->datagram + at, size > 256 ? 256 : size & 0x1FC, sum);
	}
	return fold(sum);
}

/* These two fail unless `size` is from 1 to `most`. */
INLINE int store(struct __sk_buff *skb, __u32 at, const void *from, __u64 size, const __u64 most)
{
	size -= 1;
	barrier_var(size);
	return size >= most || bpf_skb_store_bytes(skb, at, from, size + 1, 0);
}

INLINE int load(struct __sk_buff *skb, __u32 at, void *to, __u64 size, const __u64 most)
{
	size -= 1;
	barrier_var(size);
	return size >= most || bpf_skb_load_bytes(skb, at, to, size + 1);
}

/* Whether it is a whole, sound datagram from a client that we serve. */
INLINE int read_packet(struct __sk_buff *skb, struct scratch *s)
{
	s->v6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	s->udp_at = s->v6 ? UDP_AT_V6 : UDP_AT_V4;
	s->size = skb->len - s->udp_at;
	if (skb->vlan_present || skb->gso_size || bpf_skb_load_bytes(skb, 0, &s->eth, UDP_AT_V6) ||
	    load(skb, s->udp_at, s->datagram, FRESH(s->size), MAX_QUERY))
		return 0;
	barrier_var(s);
	s->client.link = skb->ifindex;
	if (s->v6) {
		if (s->ip6.version != 6 || s->ip6.nexthdr != IPPROTO_UDP || bpf_ntohs(s->ip6.payload_len) != s->size ||
		    !s->udp.check)
			return 0;
		s->client.dns_address = s->ip6.daddr;
	} else {
		if (s->ip4.version != 4 || s->ip4.ihl != 5 || s->ip4.protocol != IPPROTO_UDP ||
		    s->ip4.frag_off & bpf_htons(FRAGMENT) || bpf_ntohs(s->ip4.tot_len) != sizeof(s->ip4) + s->size ||
		    sum_of(&s->ip4, sizeof(s->ip4), 0) != 0xFFFF)
			return 0;
		s->client.dns_address = (struct in6_addr){ .in6_u.u6_addr32 = { s->ip4.daddr } };
	}
	struct client *client = bpf_map_lookup_elem(&clients, &s->client);
	if (!client || bpf_ntohs(s->udp.len) != s->size || bpf_ntohs(s->udp.source) < LOWEST_PORT)
		return 0;
	barrier_var(s);
	__u16 *to = s->eth.to.parts, *ours = client->gateway.parts;
	if (to[0] != ours[0] || to[1] != ours[1] || to[2] != ours[2])
		return 0;
	s->room = client->mtu + ETH_HLEN - s->udp_at - sizeof(s->udp);
	/* A sender that offloads its checksum leaves only the sum of the pseudo-header there. */
	__u16 sum = pseudo_header_sum(s);
	return !s->udp.check || s->udp.check == sum || datagram_sum(s, sum) == 0xFFFF;
}

/* Whether it is a plain query. If so, `name` has it in lower case, and `room` is the longest reply. */
INLINE int read_query(struct __sk_buff *skb, struct scratch *s)
{
	barrier_var(s);
	s->flags = bpf_ntohs(s->dns.flags);
	s->edns = s->dns.counts[2] != 0;
	if (s->flags & (QR | OPCODE) || s->dns.questions != bpf_htons(1) || s->dns.counts[0] || s->dns.counts[1] ||
	    bpf_ntohs(s->dns.counts[2]) > 1)
		return 0;
	s->at = 0;
#pragma unroll
	for (int label = 1; label < MAX_LABELS; label++) {
		__u32 at = FRESH(s->at), size = s->labels[at];
		if (!size)
			break;
		if (size > 63 || at + size + 1 >= NAME_SIZE)
			return 0;
		s->at = at + size + 1;
	}
	__u8 *end = s->labels + FRESH(s->at);
	s->type = end[1] << 8 | end[2];
	if (end[0] || s->type == TYPE_IXFR || s->type == TYPE_AXFR || end[3] || end[4] != CLASS_IN)
		return 0;
	s->name_size = s->at + 1;
	__u32 needed = sizeof(s->udp) + sizeof(s->dns) + s->name_size + 4, limit = 512;
	s->records_at = s->udp_at + needed;
	s->opt.flags = 0;
	if (s->edns) {
		__builtin_memcpy(&s->opt, end + 5, sizeof(s->opt));
		if (s->opt.root || s->opt.type != bpf_htons(TYPE_OPT) || s->opt.version)
			return 0;
		needed += sizeof(s->opt) + bpf_ntohs(s->opt.size);
		limit = bpf_ntohs(s->opt.udp_size);
		limit = limit < 512 ? 512 : limit > MAX_REPLY ? MAX_REPLY : limit;
	}
	s->room = limit < s->room ? limit : s->room;
	__builtin_memset(s->words, 0, 2 * NAME_SIZE);
	if (needed > s->size ||
	    load(skb, s->udp_at + sizeof(s->udp) + sizeof(s->dns), s->name, FRESH(s->name_size), NAME_SIZE))
		return 0;
	barrier_var(s);
#pragma unroll
	for (int i = 0; i < NAME_SIZE / 8; i++) { /* Eight bytes at once. No label's length is a letter. */
		const __u64 each = 0x0101010101010101, word = s->words[i], low = word & 0x7F * each;
		if (8 * i >= FRESH(s->name_size))
			break;
		__u64 capitals = (low + (0x80 - 'A') * each) & ~(low + (0x7F - 'Z') * each) & ~word & 0x80 * each;
		s->words[i] = word | capitals >> 2;
	}
	return 1;
}

/* The entry for the name's labels from `at` on. */
INLINE struct name *find(struct scratch *s)
{
	__u8 *suffix = s->name + FRESH(s->at);
	if (s->name_size - s->at > SHORT_NAME_SIZE)
		return bpf_map_lookup_elem(&long_names, suffix);
	return bpf_map_lookup_elem(&names, suffix);
}

/* The verdict of the name's own entry, or else that of its closest ancestor. */
INLINE enum verdict look_up(struct scratch *s)
{
	barrier_var(s);
	s->at = 0;
	struct name *found = find(s);
	if (found) {
		s->entry = *found;
		return s->type == TYPE_A ? s->entry.a : s->type == TYPE_AAAA ? s->entry.aaaa :
		       s->type == TYPE_SRV ? LOOK_FURTHER : s->entry.other;
	}
#pragma unroll
	for (int label = 2; label < MAX_LABELS; label++) {
		s->at += s->name[FRESH(s->at)] + 1;
		if (s->at + 1 >= s->name_size)
			break;
		if ((found = find(s)))
			return found->below;
	}
	return LOOK_FURTHER;
}

/* With no agent at all, old answers are better than none. But a listener that lacks our tag belongs to an
 * agent that will never update or remove this program, such as an earlier release. Then it retires. */
INLINE int is_in_charge(struct __sk_buff *skb, struct scratch *s, struct state *state)
{
#pragma unroll
	for (int try = 0; try < 2; try++) {
		const __be16 port = bpf_htons(try ? 53 : SPARE_DNS_PORT);
		struct bpf_sock *listener;
		barrier_var(s);
		if (s->v6) {
			__builtin_memcpy(s->tuple.ipv6.saddr, &s->ip6.saddr, 32);
			s->tuple.ipv6.sport = s->udp.source, s->tuple.ipv6.dport = port;
			listener = bpf_sk_lookup_udp(skb, &s->tuple, sizeof(s->tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
		} else {
			__builtin_memcpy(&s->tuple.ipv4.saddr, &s->ip4.saddr, 8);
			s->tuple.ipv4.sport = s->udp.source, s->tuple.ipv4.dport = port;
			listener = bpf_sk_lookup_udp(skb, &s->tuple, sizeof(s->tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
		}
		if (!listener)
			continue;
		/* One on all addresses is another DNS server. An IPv6 socket that has an address sets src_ip4 too. */
		s->listener_tag = listener->priority, s->listener_address = listener->src_ip4;
		bpf_sk_release(listener);
		if (s->listener_tag == KNOWS_KERNEL_DNS)
			return 1;
		if (s->listener_address)
			return state->expires = 0;
	}
	return bpf_map_lookup_elem(&dns_link, &s->zero) != 0;
}

/* Fills in the reply's DNS header, and sizes the packet. Until this succeeds, the packet is untouched. */
INLINE int begin_reply(struct __sk_buff *skb, struct scratch *s, struct state *state, __u16 flags, __u32 size)
{
	barrier_var(s);
	s->dns.flags = bpf_htons(QR | RA | flags | (s->flags & (RD | CD)));
	s->dns.counts[2] = bpf_htons(bpf_ntohs(s->dns.counts[2]) + s->edns);
	s->size = s->records_at + size + s->edns * sizeof(s->opt) - s->udp_at;
	return s->size <= sizeof(s->udp) + s->room && is_in_charge(skb, s, state) &&
	       !bpf_skb_change_tail(skb, s->udp_at + s->size, 0);
}

INLINE int write_stored(struct __sk_buff *skb, struct scratch *s, struct answer *answer)
{
	barrier_var(s);
	if (answer->size && store(skb, s->records_at, answer->records, FRESH(answer->size), MAX_RECORDS_SIZE))
		return 0;
	if (answer->ring_size) { /* The addresses from `cut` on come first, and then those before it. */
		s->cut = answer->turn % answer->ring_size;
		answer->turn = s->cut + answer->stride;
		__u32 at = s->records_at + answer->ring_at;
		if (s->cut && (load(skb, at, s->labels, FRESH(answer->ring_size), MAX_RECORDS_SIZE) ||
		               store(skb, at, s->labels + (FRESH(s->cut) & 0x7FF), answer->ring_size - s->cut, MAX_RECORDS_SIZE) ||
		               store(skb, at + answer->ring_size - s->cut, s->labels, FRESH(s->cut), MAX_RECORDS_SIZE)))
			return 0;
	}
	__u64 left = answer->expires - s->now;
	if (answer->expires && left < MAX_TTL * SECOND) {
		s->ttl = bpf_htonl(left / SECOND + 1);
#pragma unroll
		for (int i = 0; i < MAX_TIMED_RECORDS && answer->ttl_at[i]; i++)
			if (bpf_skb_store_bytes(skb, s->records_at + answer->ttl_at[i], &s->ttl, sizeof(s->ttl), 0))
				return 0;
	}
	return 1;
}

INLINE int write_inline(struct __sk_buff *skb, struct scratch *s, struct state *state)
{
	barrier_var(s);
	if (s->verdict == ONE_RECORD && s->type == TYPE_A)
		return !bpf_skb_store_bytes(skb, s->records_at, s->entry.a_record, sizeof(s->entry.a_record), 0);
	if (s->verdict == ONE_RECORD)
		return !bpf_skb_store_bytes(skb, s->records_at, s->entry.aaaa_record, sizeof(s->entry.aaaa_record), 0);
	/* The SOA's three names end in pointers to the zone's, which lies at the end of the question's. */
	s->soa = state->soa;
	s->soa.bytes[1] = s->soa.bytes[20] = s->soa.bytes[33] = sizeof(s->dns) + s->name_size - state->zone_size;
	return !bpf_skb_store_bytes(skb, s->records_at, &s->soa, SOA_SIZE, 0);
}

#define SWAP(a, b) ({ typeof(a) first = a; a = b; b = first; })

/* Adds OPT and the headers, which turn the packet round. */
INLINE int end_reply(struct __sk_buff *skb, struct scratch *s)
{
	barrier_var(s);
	if (s->edns) {
		s->opt = (struct opt){ 0, bpf_htons(TYPE_OPT), bpf_htons(MAX_REPLY), .flags = s->opt.flags & bpf_htons(DO) };
		if (bpf_skb_store_bytes(skb, skb->len - sizeof(s->opt), &s->opt, sizeof(s->opt), 0))
			return 0;
	}
	barrier_var(s);
#pragma unroll
	for (int i = 0; i < 3; i++)
		SWAP(s->eth.to.parts[i], s->eth.from.parts[i]);
	SWAP(s->udp.source, s->udp.dest);
	s->udp.len = bpf_htons(s->size);
	s->udp.check = 0;
	if (s->v6) {
#pragma unroll
		for (int i = 0; i < 4; i++)
			SWAP(s->ip6.saddr.in6_u.u6_addr32[i], s->ip6.daddr.in6_u.u6_addr32[i]);
		*(__be32 *)&s->ip6 = bpf_htonl(6 << 28);
		s->ip6.payload_len = s->udp.len;
		s->ip6.hop_limit = 64;
	} else {
		SWAP(s->ip4.saddr, s->ip4.daddr);
		s->ip4.tot_len = bpf_htons(sizeof(s->ip4) + s->size);
		s->ip4.tos = s->ip4.check = 0;
		s->ip4.ttl = 64;
		s->ip4.check = ~sum_of(&s->ip4, sizeof(s->ip4), 0);
	}
	barrier_var(s);
	__u32 check_at = s->udp_at + __builtin_offsetof(struct udphdr, check);
	__u16 sum = pseudo_header_sum(s);
	if (store(skb, 0, &s->eth, FRESH(s->udp_at), UDP_AT_V6) ||
	    bpf_skb_store_bytes(skb, s->udp_at, s->datagram, sizeof(s->udp) + sizeof(s->dns), 0) ||
	    bpf_l4_csum_replace(skb, check_at, 0, sum, BPF_F_PSEUDO_HDR))
		return 0;
	/* If the packet's checksum is left to offloading, the kernel has put the sum there as it is, and that
	 * is all. If not, it has put the complement, and the datagram's sum must be added. */
	if (load_half(skb, check_at) == bpf_ntohs(sum))
		return 1;
	if (load(skb, s->udp_at, s->datagram, FRESH(s->size), sizeof(s->udp) + MAX_REPLY))
		return 0;
	s->udp.check = 0;
	return !bpf_l4_csum_replace(skb, check_at, 0, datagram_sum(s, 0), BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE);
}

SEC("tc")
int edgeproxy_dns(struct __sk_buff *skb)
{
	/* No query is shorter than IPv6's headers and a port, so the reads below stay inside the packet. */
	if (skb->len < UDP_AT_V6 + 4 || skb->len > UDP_AT_V4 + MAX_QUERY)
		return NEXT_FILTER;
	if (skb->protocol == bpf_htons(ETH_P_IP) ? load_half(skb, UDP_AT_V4 + 2) != 53 :
	    skb->protocol != bpf_htons(ETH_P_IPV6) || load_half(skb, UDP_AT_V6 + 2) != 53)
		return NEXT_FILTER;

	__u32 zero = 0;
	struct scratch *s = bpf_map_lookup_elem(&scratch, &zero);
	if (!s || !read_packet(skb, s) || !read_query(skb, s))
		return NEXT_FILTER;
	s->verdict = look_up(s);
	s->now = bpf_ktime_get_ns();
	struct state *current = bpf_map_lookup_elem(&state, &s->zero);
	if (!current || s->now >= current->expires || (s->verdict == NXDOMAIN && !current->may_deny))
		return NEXT_FILTER;

	barrier_var(s);
	if (s->verdict == LOOK_FURTHER) {
		s->question.type = s->type;
		s->question.dnssec_ok = !!(s->opt.flags & bpf_htons(DO));
		s->question.checking_disabled = !!(s->flags & CD);
		struct answer *answer = bpf_map_lookup_elem(&answers, &s->question);
		if (!answer || (answer->expires && s->now >= answer->expires))
			return NEXT_FILTER;
		__builtin_memcpy(s->dns.counts, answer->counts, sizeof(answer->counts));
		__u16 flags = answer->flags & (s->question.dnssec_ok || s->flags & AD ? ~0 : ~AD);
		if (!begin_reply(skb, s, current, flags, answer->size))
			return NEXT_FILTER;
		if (!write_stored(skb, s, answer))
			return TC_ACT_SHOT;
	} else {
		int denies = s->verdict != ONE_RECORD;
		s->dns.counts[0] = bpf_htons(!denies), s->dns.counts[1] = bpf_htons(denies), s->dns.counts[2] = 0;
		__u32 size = denies ? SOA_SIZE : s->type == TYPE_A ? sizeof(s->entry.a_record) : sizeof(s->entry.aaaa_record);
		if (!begin_reply(skb, s, current, s->verdict == NXDOMAIN ? AA | RCODE_NXDOMAIN : AA, size))
			return NEXT_FILTER;
		if (!write_inline(skb, s, current))
			return TC_ACT_SHOT;
	}
	if (!end_reply(skb, s))
		return TC_ACT_SHOT;
	s->answered++;
	/* The frame was for the bridge, and so another host's to this link. It goes straight into the pod. */
	bpf_skb_change_type(skb, PACKET_HOST);
	return bpf_redirect_peer(skb->ifindex, 0);
}
