"""The optional cloud-side controller: `plan` decides, `kube` talks to the API, `controllers` joins them."""
