#!/bin/sh
# Compiles responder.bpf.c to the given file, or else to the object beside it that the agent ships.
# The object suits every little-endian processor.
set -eu
target=$(realpath "${1:-$(dirname "$0")/responder.bpf.o}")
cd "$(dirname "$0")"
# With v3 the compiler saves 32-bit registers on the stack, which Linux 6.1 refuses without CAP_PERFMON.
# libbpf reads the maps' definitions from the type information that -g adds. The rest of that is stripped.
clang-14 -target bpfel -mcpu=v2 -O2 -g -Wall -Werror -ffreestanding -fdebug-prefix-map="$PWD"=. \
    -I"/usr/include/$(gcc -print-multiarch)" -c responder.bpf.c -o "$target"
llvm-strip-14 --strip-debug "$target"
