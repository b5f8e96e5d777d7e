"""Sites, nodes and pods as network namespaces, for the demo, the tests and the benchmarks."""
