/* Answers pods' DNS queries at tc ingress of their links, from maps that Python fills.
 *
 * The query is overwritten with its reply and sent back. Whatever is in any way unusual goes on untouched,
 * and so reaches Python. layout.py packs the structures below. `make bpf` rebuilds the object.
 *
 * The agent lacks CAP_PERFMON, so the verifier also follows mispredicted branches and forbids comparing
 * pointers. Hence loops are unrolled, the packet is reached only through helpers, and work is done in a
 * per-CPU map and not on the stack, where each write would cost a speculation barrier.
 */

#include <linux/bpf.h>
#include <linux/if_ether.h>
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

#define NAME_SIZE 152 /* The longest Service name has 147 bytes. An element then takes 256. */
#define MAX_LABELS 16
#define MAX_QUERY 512
#define MAX_REPLY 1232
#define MAX_RECORDS_SIZE 1216
#define MAX_TIMED_RECORDS 16
#define MAX_TTL 30
#define SECOND 976563 /* In units of 1,024 ns. */
#define LOWEST_PORT 768 /* The agent's checks of the path to Python come from lower ones. */
#define KNOWS_KERNEL_DNS 0xED9E0000

enum { TYPE_A = 1, TYPE_AAAA = 28, TYPE_SRV = 33, TYPE_OPT = 41, TYPE_IXFR = 251, TYPE_AXFR = 252 };
enum { QR = 0x8000, OPCODE = 0x7800, AA = 0x400, RD = 0x100, RA = 0x80, AD = 0x20, CD = 0x10, DO = 0x8000 };
enum verdict { LOOK_FURTHER, NODATA, NXDOMAIN, ONE_RECORD };

struct state {
	__u64 expires; /* The agent keeps putting it off. */
	__u8 may_deny; /* Whether `names` is whole. */
	__u8 zone_size;
	__u8 soa[54]; /* As in a denial of the zone's own name. */
};

struct client_key { __u32 link, dns_address[4]; };
struct mac { __u16 parts[3]; };
struct client { struct mac gateway; __u16 mtu; };

/* A name of the zone: what to do for each type, and for the names below it that are not in the map. */
struct name {
	__u8 a, aaaa, other, below;
	__u8 a_record[16], aaaa_record[28];
};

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
	__u16 alignment;
	struct { struct mac to, from; __be16 type; } eth;
	union { struct iphdr ip4; struct ipv6hdr ip6; };
	struct client_key client;
	struct bpf_sock_tuple tuple;
	struct name entry;
	struct opt opt;
	__u8 soa[54], at, name_size, edns, verdict;
	__u16 size, room, flags, cut;
	__be32 ttl;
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
MAP(names, HASH, 65536, BPF_F_NO_PREALLOC, __u8[NAME_SIZE], struct name);
MAP(answers, HASH, 4096, BPF_F_NO_PREALLOC, struct question, struct answer);

/* These read the packet with no helper call, which matters since every packet meets them. */
unsigned long long load_byte(void *skb, unsigned long long offset) asm("llvm.bpf.load.byte");
unsigned long long load_half(void *skb, unsigned long long offset) asm("llvm.bpf.load.half");

INLINE __u16 fold(__u32 sum)
{
	sum = (sum & 0xFFFF) + (sum >> 16);
	return sum + (sum >> 16);
}

INLINE __u32 pseudo_header_sum(struct scratch *s, int v6)
{
	__u32 rest = s->udp.len + bpf_htons(IPPROTO_UDP);
	return v6 ? bpf_csum_diff(0, 0, (void *)&s->ip6.saddr, 32, rest) : bpf_csum_diff(0, 0, &s->ip4.saddr, 8, rest);
}

/* Of the `size` bytes of `datagram`. The helper takes whole words, and at most 512 bytes. */
INLINE __u32 datagram_sum(struct scratch *s, __u32 sum)
{
	__builtin_memset(s->datagram + (FRESH(s->size) & 0x7FF), 0, 3);
#pragma unroll
	for (int at = 0; at < MAX_REPLY; at += 256)
		if (FRESH(s->size) > at) {
			__u64 size = FRESH(s->size) - at + 3;
			sum = bpf_csum_diff(0, 0, (void *)s->datagram + at, size > 256 ? 256 : size & 0x1FC, sum);
		}
	return sum;
}

INLINE int store(struct __sk_buff *skb, __u32 at, const void *from, __u64 size, __u64 most)
{
	barrier_var(size);
	if (size < 1)
		return 0;
	barrier_var(size);
	return size > most ? -1 : bpf_skb_store_bytes(skb, at, from, size, 0);
}

INLINE int load(struct __sk_buff *skb, __u32 at, void *to, __u64 size, __u64 most)
{
	size -= 1;
	barrier_var(size);
	return size >= most ? -1 : bpf_skb_load_bytes(skb, at, to, size + 1);
}

/* Whether it is a whole, sound datagram from a client that we serve. */
INLINE int read_packet(struct __sk_buff *skb, struct scratch *s, int v6, __u32 udp_at)
{
	__u32 size = skb->len - udp_at;
	if (skb->vlan_present || skb->gso_size || bpf_skb_load_bytes(skb, 0, &s->eth, udp_at) ||
	    load(skb, udp_at, s->datagram, size, MAX_QUERY))
		return 0;
	s->client.link = skb->ifindex;
	if (v6) {
		if (s->ip6.version != 6 || bpf_ntohs(s->ip6.payload_len) != size || !s->udp.check)
			return 0;
		__builtin_memcpy(s->client.dns_address, &s->ip6.daddr, 16);
	} else {
		if (*(__u8 *)&s->ip4 != 0x45 || s->ip4.frag_off & bpf_htons(0x3FFF) ||
		    bpf_ntohs(s->ip4.tot_len) != size + sizeof(s->ip4) ||
		    fold(bpf_csum_diff(0, 0, (void *)&s->ip4, sizeof(s->ip4), 0)) != 0xFFFF)
			return 0;
		__builtin_memset(s->client.dns_address, 0, 16);
		s->client.dns_address[0] = s->ip4.daddr;
	}
	struct client *client = bpf_map_lookup_elem(&clients, &s->client);
	if (!client)
		return 0;
	__u16 *to = s->eth.to.parts, *ours = client->gateway.parts;
	if (to[0] != ours[0] || to[1] != ours[1] || to[2] != ours[2] ||
	    bpf_ntohs(s->udp.len) != size || bpf_ntohs(s->udp.source) < LOWEST_PORT)
		return 0;
	s->size = size;
	s->room = client->mtu + ETH_HLEN - udp_at - sizeof(s->udp);
	/* A sender that offloads its checksum leaves only the sum of the pseudo-header there. */
	__u32 sum = pseudo_header_sum(s, v6);
	return !s->udp.check || s->udp.check == fold(sum) || fold(datagram_sum(s, sum)) == 0xFFFF;
}

/* Whether it is a plain query. If so, `question` has it in lower case, and `room` is the longest reply. */
INLINE int read_query(struct __sk_buff *skb, struct scratch *s, __u32 name_at)
{
	s->flags = bpf_ntohs(s->dns.flags);
	s->edns = s->dns.counts[2] != 0;
	if (s->flags & (QR | OPCODE) || s->dns.questions != bpf_htons(1) || s->dns.counts[0] || s->dns.counts[1] ||
	    bpf_ntohs(s->dns.counts[2]) > 1)
		return 0;
	s->at = 0;
#pragma unroll
	for (int label = 0; label < MAX_LABELS; label++) {
		__u32 at = FRESH(s->at), size = s->labels[at];
		if (!size)
			break;
		if (size > 63 || at + size + 1 >= NAME_SIZE)
			return 0;
		s->at = at + size + 1;
	}
	__u8 *end = s->labels + FRESH(s->at);
	if (end[0] || end[3] || end[4] != 1) /* Too many labels, or not the class IN. */
		return 0;
	s->name_size = s->at + 1;
	__u32 needed = sizeof(s->udp) + sizeof(s->dns) + s->name_size + 4, limit = 512;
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
	if (needed > s->size || load(skb, name_at, s->name, FRESH(s->name_size), NAME_SIZE))
		return 0;
#pragma unroll
	for (int i = 0; i < NAME_SIZE / 8; i++) { /* Eight bytes at once. No label's length is a letter. */
		const __u64 each = 0x0101010101010101, word = s->words[i], low = word & 0x7F * each;
		__u64 capitals = (low + (0x80 - 'A') * each) & ~(low + (0x7F - 'Z') * each) & ~word & 0x80 * each;
		s->words[i] = word | capitals >> 2;
	}
	return 1;
}

/* The verdict of the name's own entry, or else that of its closest ancestor. */
INLINE enum verdict look_up(struct scratch *s, __u16 type)
{
	struct name *found = bpf_map_lookup_elem(&names, s->name);
	if (found) {
		s->entry = *found;
		return type == TYPE_A ? s->entry.a : type == TYPE_AAAA ? s->entry.aaaa :
		       type == TYPE_SRV ? LOOK_FURTHER : s->entry.other;
	}
	s->at = 0;
#pragma unroll
	for (int label = 1; label < MAX_LABELS; label++) {
		s->at += s->name[FRESH(s->at)] + 1;
		__u8 *suffix = s->name + FRESH(s->at);
		if (!*suffix)
			break;
		if ((found = bpf_map_lookup_elem(&names, suffix)))
			return found->below;
	}
	return LOOK_FURTHER;
}

/* With no agent at all, old answers are better than none. But a listener that lacks our tag belongs to an
 * agent that will never update or remove this program, such as an earlier release. Then it retires. */
INLINE int is_in_charge(struct __sk_buff *skb, struct scratch *s, struct state *state, int v6, __u32 *zero)
{
	if (v6)
		__builtin_memcpy(s->tuple.ipv6.saddr, &s->ip6.saddr, 32);
	else
		__builtin_memcpy(&s->tuple.ipv4.saddr, &s->ip4.saddr, 8);
	__be16 *ports = v6 ? &s->tuple.ipv6.sport : &s->tuple.ipv4.sport;
	ports[0] = s->udp.source;
#pragma unroll
	for (int spare = 1; spare >= 0; spare--) {
		ports[1] = bpf_htons(spare ? 253 : 53);
		struct bpf_sock *listener = bpf_sk_lookup_udp(
			skb, &s->tuple, v6 ? sizeof(s->tuple.ipv6) : sizeof(s->tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
		if (!listener)
			continue;
		__u32 tag = listener->priority, has_address = listener->src_ip4; /* Set in IPv6 sockets too. */
		bpf_sk_release(listener);
		if (tag == KNOWS_KERNEL_DNS)
			return 1;
		if (has_address)
			return state->expires = 0;
	}
	return bpf_map_lookup_elem(&dns_link, zero) != 0;
}

INLINE int write_stored(struct __sk_buff *skb, struct scratch *s, struct answer *answer, __u32 at, __u64 now)
{
	int error = store(skb, at, answer->records, answer->size, MAX_RECORDS_SIZE);
	__u32 ring_at = at + answer->ring_at, ring_size = answer->ring_size;
	if (ring_size) { /* The addresses from `cut` on come first, and then those before it. */
		__u32 cut = answer->turn % ring_size;
		answer->turn = cut + answer->stride;
		s->cut = cut;
		error |= load(skb, ring_at, s->labels, ring_size, MAX_RECORDS_SIZE);
		error |= store(skb, ring_at, s->labels + (FRESH(s->cut) & 0x7FF), ring_size - cut, MAX_RECORDS_SIZE);
		error |= store(skb, ring_at + ring_size - cut, s->labels, cut, MAX_RECORDS_SIZE);
	}
	__u64 left = (answer->expires - now) >> 10; /* Small enough for the division that 32-bit kernels have. */
	if (answer->expires && left < MAX_TTL * SECOND) {
		s->ttl = bpf_htonl((__u32)left / SECOND + 1);
#pragma unroll
		for (int i = 0; i < MAX_TIMED_RECORDS; i++) {
			if (!answer->ttl_at[i])
				break;
			error |= bpf_skb_store_bytes(skb, at + answer->ttl_at[i], &s->ttl, sizeof(s->ttl), 0);
		}
	}
	return error;
}

/* The SOA's three names end in pointers to the zone's, which lies at the end of the question's. */
INLINE int write_denial(struct __sk_buff *skb, struct scratch *s, struct state *state, __u32 at)
{
	__builtin_memcpy(s->soa, state->soa, sizeof(s->soa));
	s->soa[1] = s->soa[20] = s->soa[33] = sizeof(s->dns) + s->name_size - state->zone_size;
	return bpf_skb_store_bytes(skb, at, s->soa, sizeof(s->soa), 0);
}

#define SWAP(a, b) ({ typeof(a) first = a; a = b; b = first; })

/* Turns the packet round. Its DNS message is complete but for the header, which `s` has. */
INLINE int write_headers(struct __sk_buff *skb, struct scratch *s, int v6, __u32 udp_at)
{
	SWAP(s->eth.to, s->eth.from);
	SWAP(s->udp.source, s->udp.dest);
	s->udp.len = bpf_htons(s->size);
	s->udp.check = 0;
	if (v6) {
		SWAP(s->ip6.saddr, s->ip6.daddr);
		*(__be32 *)&s->ip6 = bpf_htonl(6 << 28);
		s->ip6.payload_len = s->udp.len;
		s->ip6.hop_limit = 64;
	} else {
		SWAP(s->ip4.saddr, s->ip4.daddr);
		s->ip4.tot_len = bpf_htons(sizeof(s->ip4) + s->size);
		s->ip4.tos = s->ip4.check = 0;
		s->ip4.ttl = 64;
		s->ip4.check = ~fold(bpf_csum_diff(0, 0, (void *)&s->ip4, sizeof(s->ip4), 0));
	}
	/* The kernel adds the second sum only if the packet's checksum is not left to offloading. */
	__u32 check_at = udp_at + __builtin_offsetof(struct udphdr, check);
	return bpf_skb_store_bytes(skb, 0, &s->eth, udp_at, 0) ||
	       bpf_skb_store_bytes(skb, udp_at, s->datagram, sizeof(s->udp) + sizeof(s->dns), 0) ||
	       load(skb, udp_at, s->datagram, FRESH(s->size), sizeof(s->udp) + MAX_REPLY) ||
	       bpf_l4_csum_replace(skb, check_at, 0, pseudo_header_sum(s, v6), BPF_F_PSEUDO_HDR) ||
	       bpf_l4_csum_replace(skb, check_at, 0, datagram_sum(s, 0), BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE);
}

INLINE int respond(struct __sk_buff *skb, const int v6)
{
	const __u32 udp_at = ETH_HLEN + (v6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
	const __u32 name_at = udp_at + sizeof(struct udphdr) + sizeof(struct dns_header);
	if (skb->len <= name_at || skb->len > udp_at + MAX_QUERY ||
	    load_byte(skb, ETH_HLEN + (v6 ? 6 : 9)) != IPPROTO_UDP || load_half(skb, udp_at + 2) != 53)
		return NEXT_FILTER;

	__u32 zero = 0;
	struct scratch *s = bpf_map_lookup_elem(&scratch, &zero);
	struct state *now_state = bpf_map_lookup_elem(&state, &zero);
	if (!s || !now_state || !read_packet(skb, s, v6, udp_at) || !read_query(skb, s, name_at))
		return NEXT_FILTER;
	__u8 *end = s->labels + FRESH(s->name_size);
	__u16 type = end[0] << 8 | end[1];
	__u64 now = bpf_ktime_get_ns();
	if (type == TYPE_IXFR || type == TYPE_AXFR || now >= now_state->expires)
		return NEXT_FILTER;

	s->verdict = look_up(s, type);
	s->question.type = type;
	s->question.dnssec_ok = !!(s->opt.flags & bpf_htons(DO));
	s->question.checking_disabled = !!(s->flags & CD);
	struct answer *answer = 0;
	__u32 flags = AA, size;
	s->dns.counts[0] = s->dns.counts[1] = s->dns.counts[2] = 0;
	if (s->verdict == LOOK_FURTHER) {
		answer = bpf_map_lookup_elem(&answers, &s->question);
		if (!answer || (answer->expires && now >= answer->expires))
			return NEXT_FILTER;
		__builtin_memcpy(s->dns.counts, answer->counts, sizeof(answer->counts));
		flags = answer->flags & (s->question.dnssec_ok || s->flags & AD ? ~0 : ~AD);
		size = answer->size;
	} else if (s->verdict == ONE_RECORD) {
		s->dns.counts[0] = bpf_htons(1);
		size = type == TYPE_A ? sizeof(s->entry.a_record) : sizeof(s->entry.aaaa_record);
	} else {
		if (s->verdict == NXDOMAIN && !now_state->may_deny)
			return NEXT_FILTER;
		s->dns.counts[1] = bpf_htons(1);
		flags |= s->verdict == NXDOMAIN ? 3 : 0;
		size = sizeof(s->soa);
	}
	s->dns.flags = bpf_htons(QR | RA | flags | (s->flags & (RD | CD)));
	s->dns.counts[2] = bpf_htons(bpf_ntohs(s->dns.counts[2]) + s->edns);
	__u32 at = name_at + s->name_size + 4, total = at + size + s->edns * sizeof(s->opt);
	s->size = total - udp_at;
	if (s->size > sizeof(s->udp) + s->room || !is_in_charge(skb, s, now_state, v6, &zero) ||
	    bpf_skb_change_tail(skb, total, 0))
		return NEXT_FILTER;

	int error;
	if (answer)
		error = write_stored(skb, s, answer, at, now);
	else if (s->verdict != ONE_RECORD)
		error = write_denial(skb, s, now_state, at);
	else if (s->question.type == TYPE_A)
		error = bpf_skb_store_bytes(skb, at, s->entry.a_record, sizeof(s->entry.a_record), 0);
	else
		error = bpf_skb_store_bytes(skb, at, s->entry.aaaa_record, sizeof(s->entry.aaaa_record), 0);
	if (s->edns) {
		s->opt = (struct opt){ 0, bpf_htons(TYPE_OPT), bpf_htons(MAX_REPLY), .flags = s->opt.flags & bpf_htons(DO) };
		error |= bpf_skb_store_bytes(skb, skb->len - sizeof(s->opt), &s->opt, sizeof(s->opt), 0);
	}
	if (error || write_headers(skb, s, v6, udp_at))
		return TC_ACT_SHOT;
	s->answered++;
	return bpf_redirect(skb->ifindex, 0);
}

SEC("tc")
int edgeproxy_dns(struct __sk_buff *skb)
{
	if (skb->protocol == bpf_htons(ETH_P_IP))
		return respond(skb, 0);
	if (skb->protocol == bpf_htons(ETH_P_IPV6))
		return respond(skb, 1);
	return NEXT_FILTER;
}
