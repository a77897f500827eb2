"""The HTTP side: routes, limits, jobs and the web page. Never imports torch."""
