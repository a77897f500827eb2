"""What stands before the routes: the gate and its checks, a proxy's prefix, and the request log."""
