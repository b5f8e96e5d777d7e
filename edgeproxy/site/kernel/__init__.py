"""The links, addresses, routes and rules that the site keeps in the kernel."""
