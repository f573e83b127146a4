"""A workspace: a folder in which an agent can run commands and edit files, and nothing else.

- `workspace.py`: the public `Workspace`, which puts the rest together.
- `session.py`: what a workspace keeps while it is open.
- `rules.py`: what may be read, what may be changed and what is hidden. Commands and the file tools
  both obey these rules.
- `toolchains.py`: finds what the programs on `PATH` need in order to run.
- `survey.py`: walks the folder, to find secret files and to tell what has changed.
- `hard_links.py`: keeps commands from changing a file outside through another of its names.
- `git.py`: what git needs, and what of it has to be hidden.
- `sandbox.py`: turns the rules into a bubblewrap command line.
- `hints.py`: explains what the sandbox has stopped.
- `files.py`: the file tools, which run in this process.
- `imports.py`: keeps this process from importing what the model has written.

Treat everything inside the folder as written by a stranger. It must never decide what is mounted,
and this process must never run any of it.
"""
