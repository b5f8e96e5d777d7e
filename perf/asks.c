/* A DNS client that costs little itself. Usage: asks ADDRESS FILE AT_ONCE SECONDS
 *
 * FILE has lines of a name and A or AAAA, as for dnsperf. It sends AT_ONCE queries, waits for all their
 * replies, and goes on so. It prints the count of queries, its CPU seconds, and the median wait for a round.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_QUERIES = 1 << 14, MAX_ROUNDS = 1 << 20 };
static struct { unsigned char bytes[280]; int size; } queries[MAX_QUERIES];
static float waits[MAX_ROUNDS];

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int compare(const void *a, const void *b) {
    return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b);
}

static int read_queries(FILE *file) {
    char name[254], type[8];
    int count = 0;
    for (; count < MAX_QUERIES && fscanf(file, "%253s %7s", name, type) == 2; count++) {
        unsigned char *start = queries[count].bytes, *at = start + 12;
        start[0] = count >> 8, start[1] = count, start[2] = start[5] = 1;
        for (char *label = strtok(name, "."); label; label = strtok(NULL, "."))
            at += sprintf((char *)at, "%c%s", (int)strlen(label), label);
        at[2] = strcmp(type, "A") ? 28 : 1, at[4] = 1;
        queries[count].size = at + 5 - start;
    }
    return count;
}

int main(int argc, char **argv) {
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(53)};
    struct timeval patience = {2, 0};
    if (argc != 5 || !inet_aton(argv[1], &server.sin_addr)) return 2;
    int count = read_queries(fopen(argv[2], "r")), at_once = atoi(argv[3]), client = socket(AF_INET, SOCK_DGRAM, 0);
    setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (connect(client, (void *)&server, sizeof server)) return perror("asks"), 1;

    long sent = 0, rounds = 0;
    double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID), last = seconds(CLOCK_MONOTONIC), end = last + atof(argv[4]);
    while ((last < end || sent < count) && rounds < MAX_ROUNDS) {
        for (int i = 0; i < at_once; i++, sent++) send(client, queries[sent % count].bytes, queries[sent % count].size, 0);
        for (int i = 0; i < at_once; i++) {
            unsigned char reply[512];
            if (recv(client, reply, sizeof reply, 0) < 12) return perror("asks"), 1;
            if ((reply[3] & 15) != 0 && (reply[3] & 15) != 3) return fputs("a query failed\n", stderr), 1;
        }
        double now = seconds(CLOCK_MONOTONIC);
        waits[rounds++] = now - last, last = now;
    }
    cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    qsort(waits, rounds, sizeof *waits, compare);
    printf("%ld %g %g\n", sent, cpu, waits[rounds / 2]);
}
