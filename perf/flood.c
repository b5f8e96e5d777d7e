/* Sends the smallest UDP packets, and prints how many for each CPU second. Usage: flood ADDRESS PORT COUNT */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    char payload[32] = {0};
    int client = socket(AF_INET, SOCK_DGRAM, 0), count = atoi(argv[3]);
    if (!inet_aton(argv[1], &to.sin_addr) || connect(client, (void *)&to, sizeof to)) return perror("flood"), 1;
    clock_t began = clock();
    for (int i = 0; i < count; i++)
        if (send(client, payload, sizeof payload, 0) < 0) return perror("flood"), 1;
    printf("%g\n", (double)count * CLOCKS_PER_SEC / (clock() - began));
}
