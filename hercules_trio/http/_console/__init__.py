"""The console: web pages on which operators see any stored run, and decide its pending calls.

- `routes.py` takes each request through signing in, and sends pages and errors with safe headers.
- `sessions.py` has the cookie, and the checks that a form has come from the console itself.
- `pages.py` reads from the store what each page shows.
- `actions.py` has what an operator can do: decide a call, and cancel or resume a run.
- `display.py` renders `templates/`, and lays out text from models and tools so that it hides
  nothing.

Every link is relative, and a run is named in the query and not in the path. So the console works
under any prefix, and for any run id. The pages work without `static/console.js`, which only keeps
them up to date. This package is imported at the first request for a page.
"""
