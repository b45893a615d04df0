"""A package, so that Playwright and its event loop stop before any other tests run."""
