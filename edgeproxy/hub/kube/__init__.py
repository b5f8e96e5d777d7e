"""The API server: requests, mirrors of its objects, careful writes, and the Lease."""
