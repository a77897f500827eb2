"""What stands before the routes: keys, limits on bodies, and the record of each request."""
