"""What the Triton kernels share. Only a call on the triton backend imports `launch` and `arithmetic`."""
