"""What travels over HTTP and into result files. The server and the client share these models."""
