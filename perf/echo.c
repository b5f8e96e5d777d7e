/* The floor for any DNS server: send each datagram back, marked as a reply. Usage: echo ADDRESS */
#include <arpa/inet.h>
#include <stdio.h>

int main(int argc, char **argv) {
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(53)}, peer;
    unsigned char packet[512];
    int server = socket(AF_INET, SOCK_DGRAM, 0);
    if (argc != 2 || !inet_aton(argv[1], &own.sin_addr) || bind(server, (void *)&own, sizeof own)) {
        perror("echo");
        return 1;
    }
    for (;;) {
        socklen_t length = sizeof peer;
        ssize_t size = recvfrom(server, packet, sizeof packet, 0, (void *)&peer, &length);
        packet[2] |= 0x80;
        sendto(server, packet, size, 0, (void *)&peer, length);
    }
}
