/* New TCP connections, one after another. Usage: connects PORT (serves), or connects PORT ADDRESS SECONDS. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int fail(void) {
    perror("connects");
    return 1;
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    if (argc == 2) {
        int server = socket(AF_INET, SOCK_STREAM, 0);
        if (bind(server, (void *)&address, sizeof address) || listen(server, 4096)) return fail();
        for (;;) close(accept(server, NULL, NULL));
    }
    inet_aton(argv[2], &address.sin_addr);
    struct linger reset = {1, 0}; /* Leaves no TIME_WAIT, so that ports do not run out. */
    double began = now(), end = began + atof(argv[3]);
    long count = 0;
    for (; now() < end; count++) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(client, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
        if (connect(client, (void *)&address, sizeof address)) return fail();
        close(client);
    }
    printf("%f\n", count / (now() - began));
}
