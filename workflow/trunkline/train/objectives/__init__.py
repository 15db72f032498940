"""The losses, and the kernels that compute them."""
