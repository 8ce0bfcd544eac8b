"""The HTTP server of `mql serve`. It needs the extra `serve`; its entry point is `server`."""
