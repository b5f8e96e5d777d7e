/* Prints what getaddrinfo finds for each argument: one line of addresses, or of the error's name. */
#include <netdb.h>
#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found = NULL;
        int error = getaddrinfo(argv[i], NULL, &hints, &found);
        if (error)
            printf(error == EAI_NONAME ? "NONAME" : error == EAI_AGAIN ? "AGAIN" : "ERROR");
        for (; !error && found; found = found->ai_next) {
            char text[64];
            getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST);
            printf("%s ", text);
        }
        printf("\n");
    }
}
